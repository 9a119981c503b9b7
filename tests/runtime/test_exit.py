"""Leaving, and interrupting, while a compile is under way."""

import signal
import subprocess
import sys
import threading

import pytest

from laya_jax.runtime import executables
from tests.support.standins import FIXTURES, ROOT

PRELUDE = """
import sys, time, laya_jax
from laya_jax.runtime import executables
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.program import Program
agent = laya_jax.load(sys.argv[1], "cpu", cache_dir=None)
steps = agent.engine.runner.executables
def forever(*_, **__):
    print("compiling", flush=True)
    time.sleep(600)
"""


def started(program, folder):
    command = [sys.executable, "-c", PRELUDE + program, folder]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


@pytest.mark.parametrize("has_begun", [False, True])
def test_ctrl_c_as_a_thread_starts_leaves_the_next_call_working(monkeypatch, has_begun):
    def interrupted(thread, start=threading.Thread.start):
        if has_begun:
            start(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            executables._in_a_thread("key", lambda: 7)
    assert executables._in_a_thread("key", lambda: 7).result(60) == 7


def test_exit_drops_a_compile_that_has_just_begun_and_outlasts_one_that_is_in_xla(small_folder):
    program = """
import atexit, threading, jax
in_xla, compile = threading.Event(), jax.stages.Lowered.compile
jax.stages.Lowered.compile = lambda *args: in_xla.set() or compile(*args)
atexit.register(lambda: print(agent.stats.compiles, executables.any_running()))
steps.start(Bucket(1, 64))
in_xla.wait()
steps.start(Bucket(1, 128))
"""
    process = started(program, small_folder)
    assert (*process.communicate(timeout=120), process.returncode) == ("1 False\n", "", 0)


def test_an_int8_export_answers_after_the_main_thread_has_ended():
    program = """
import atexit, sys, threading, laya_jax
export, questions = laya_jax.load(sys.argv[1]), {"q": {"type": "noul", "instructions": "Is it?"}}
first = export.predict("a", questions)
def again():
    print(export.predict("a", questions) == first)
atexit.register(again)
threading.Thread(target=lambda: threading.main_thread().join() or again()).start()
"""
    command = [sys.executable, "-c", program, FIXTURES / "export_v1/onnx"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == ["True", "True"]


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_at_once_and_again_skips_the_compile_at_exit(small_folder):
    program = """
Program.compile = forever
wait = executables.wait_for_all
executables.wait_for_all = lambda *limit: print("exiting", flush=True) or wait(*limit)
try:
    agent.warmup([(1, 64)])
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""
    process = started(program, small_folder)
    assert process.stdout.readline() == "compiling\n"
    process.send_signal(signal.SIGINT)
    assert [process.stdout.readline() for _ in "12"] == ["interrupted\n", "exiting\n"]
    process.send_signal(signal.SIGINT)
    assert (*process.communicate(timeout=120), process.returncode) == ("", "", 130)


@pytest.mark.slow
def test_a_command_does_not_wait_for_compiles_that_nothing_needs(small_folder):
    program = """
from laya_jax.cli.__main__ import main
executables._in_a_thread("unneeded", lambda: time.sleep(600))
sys.argv = ["laya-jax", "--version"]
main()
"""
    process = started(program, small_folder)
    output, errors = process.communicate(timeout=120)
    assert (output.split()[0], errors, process.returncode) == ("laya-jax", "", 0)
