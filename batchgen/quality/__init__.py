"""Knowing a job before and after its run: a starter job, a preview, scores against gold, and a report."""
