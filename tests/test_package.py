import subprocess
import sys


def test_the_manuals_names_need_only_import_onloop_which_loads_no_tensorflow():
    code = """
import sys, onloop
onloop.checkpoint.load, onloop.replay.NStep, onloop.loop.MemoryLimitError, onloop.workers.WorkerError
onloop.logs.read, onloop.memory.report()
assert not hasattr(onloop, "nothing") and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
