from batchgen.store import saving


def save_after_each_step(monkeypatch):
    """And wait for the disk, so that a test knows what is stored by the time that it is told of the step."""
    add = saving.Saver.add

    def add_and_wait(saver, answers):
        add(saver, answers)
        saver._wait()

    monkeypatch.setattr(saving, "SAVE_SECONDS", 0)
    monkeypatch.setattr(saving.Saver, "add", add_and_wait)
