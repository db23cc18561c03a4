import pytest

from benchmarks.teachers import RARE, TOPICS, Replay, messages


class Cascaded:
    """A project with a cascade, whose teacher knows each text's answer."""

    def __init__(self, project):
        self.project = project.job(schema=None, choices=[*TOPICS, RARE], cascade={"agreement": 0.9})
        self.truth = {}
        self.teacher = Replay(lambda prompt: self.truth[prompt.text])

    def rows(self, *tables):
        """Each table is pairs of a text and its answer."""
        pairs = [pair for table in tables for pair in table]
        self.truth |= dict(pairs)
        self.project.rows([text for text, _ in pairs])
        return self

    def table(self, kind, rows=1000):
        return self.rows(messages(kind, rows))

    def job(self, **changes):
        self.project.job(**changes)
        return self

    def run(self, **options):
        with self.teacher.answering():
            return self.project.run(None, **options)

    def cells(self, *names):
        return list(zip(*map(self.project.column, names or ("result", "_source")), strict=True))

    def agreement(self):
        cells = self.cells("text", "result")
        return sum(self.truth.get(text) == result for text, result in cells) / len(cells)


@pytest.fixture
def cascaded(project):
    return Cascaded(project)
