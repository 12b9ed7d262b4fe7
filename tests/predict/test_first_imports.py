"""Most of the time to a first answer goes to imports."""

from tests.judging import run_python
from tests.support import save, tiny_classifier

SLOW = {"confusable_homoglyphs", "filelock", "huggingface_hub", "regex", "subprocess", "tqdm"}


def test_a_plain_folders_first_answer_waits_for_no_package_that_it_does_not_use(tmp_path):
    folder = save(tiny_classifier(), tmp_path)
    script = f"""if True:
        import sys, imkern
        imkern.load({folder!r}, device="cpu").predict("a film")
        print(*sys.modules)
    """
    run_python("-c", script)  # which may have to build the kernels
    assert not SLOW & {*run_python("-c", script).split()}
