"""SIGKILL for a real run."""

import time

from tests.runs import MLMKIT, recipe_file, start


def start_and_kill(recipe, delay, during_save):
    """Kill the run `delay` seconds into its training, or at the first save after that.

    Returns whether it left a half-written file, or None if it finished first.
    """
    process = start(*MLMKIT, "train", recipe_file(recipe))
    if not any(" parameters for " in line for line in process.stdout):
        assert process.wait() == 0, "the run did not start"
    time.sleep(delay)

    def saving():
        return any(any(recipe.output_dir.glob(pattern)) for pattern in ("checkpoints/.partial-*", ".partial-*"))

    while during_save and process.poll() is None and not saving():
        time.sleep(0.001)
    process.kill()
    process.communicate()
    return saving() if process.returncode else None
