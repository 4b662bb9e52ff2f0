from npgpt.system.progress import progress_bar
from tests.support.server_process import wait_until


def test_slow_work_shows_its_title_before_its_first_step_and_quick_work_shows_nothing(capsys):
    with progress_bar(True, "Quick", 2, "step") as advance:
        advance(1)
    assert capsys.readouterr().err == ""
    with progress_bar(True, "Compiling", 2, "kernel"):
        assert wait_until(lambda: "Compiling" in capsys.readouterr().err, "the title", seconds=10)
