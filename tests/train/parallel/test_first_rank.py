import time
from concurrent.futures import ThreadPoolExecutor

from eagle3_mla.train.parallel import first_rank


def test_a_question_that_a_killed_launch_left_behind_is_not_counted_as_a_rank(tmp_path):
    box = tmp_path / "box"
    box.mkdir()
    (box / "left-behind.question").touch()
    with ThreadPoolExecutor(1) as pool:
        answering = pool.submit(first_rank._answer, box, 1, None, patience=30)
        time.sleep(0.5)
        assert not answering.done()
        first_rank._wait(box)
    assert not box.exists()
