"""The Answerer, which turns prompts into finished answers, and the one that uses this machine."""
