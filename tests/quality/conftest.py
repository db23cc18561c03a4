import json

import pytest
from click.testing import CliRunner

from batchgen.cli import main


@pytest.fixture
def cli():
    """Runs a command in this process, which spares each test a second of imports."""

    def invoke(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        assert "Traceback" not in result.output
        result.json = json.loads(result.stdout) if "--json" in arguments else None
        return result

    return invoke
