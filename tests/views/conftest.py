import pytest

from gradlab._cli.main import main


@pytest.fixture
def page(browser):
    """Fails the test on any console message, exception, dialog or request beyond the file."""
    context = browser.new_context(offline=True)
    page, trouble = context.new_page(), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("dialog", lambda dialog: (trouble.append("a dialog"), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))
    yield page
    context.close()
    assert trouble == []


@pytest.fixture
def show(page, tmp_path):
    def show(trace):
        trace.save(tmp_path / "trace.json")
        report = tmp_path / "report.html"
        assert main(["report", str(tmp_path / "trace.json"), "--html", str(report)]) in (0, 1)
        page.goto(report.as_uri())
        return report

    return show
