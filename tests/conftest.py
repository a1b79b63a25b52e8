"""A run in which no test passed fails, even if all were only skipped."""

import pytest


def pytest_sessionfinish(session, exitstatus):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == 0 and not session.config.option.collectonly and "passed" not in reporter.stats:
        reporter.write_line("\nThis run tested nothing.")
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
