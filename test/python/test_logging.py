"""`wigwag.set_logger`."""

import logging
import os
import re
import textwrap
import threading
from collections.abc import Callable, Iterator

import pytest
import torch.distributed as dist
import wigwag
from programs import launch, outcomes
from ranks import Rank, wait_until


@pytest.fixture(autouse=True)
def back_to_stderr() -> Iterator[None]:
    yield
    wigwag.set_logger(None)


def logger_that_calls(handle: Callable[[logging.LogRecord], object]) -> logging.Logger:
    logger, handler = logging.Logger("own"), logging.Handler()
    handler.emit = handle
    logger.addHandler(handler)
    return logger


def log(text: str) -> None:
    """Has the library log an error that quotes `text`."""
    with wigwag.Communicator(wigwag.MemoryStore(), 0, 1, wigwag.Options(log="error")) as alone:
        alone.abort(text)


def test_messages_go_to_the_logger_and_then_to_stderr_again(
    caplog: pytest.LogCaptureFixture, capfd: pytest.CaptureFixture[str]
) -> None:
    wigwag.set_logger()
    log("100% first")
    wigwag.set_logger("other")
    log("second")
    wigwag.set_logger(None)
    log("third")
    first, second = caplog.record_tuples
    assert first[:2] == ("wigwag", logging.ERROR) and re.match("rank 0: .* 100% first", first[2])
    assert second[0] == "other" and "second" in second[2]
    assert re.findall("^wigwag: .* aborted: (\\w+)", capfd.readouterr().err, re.M) == ["third"]
    with pytest.raises(wigwag.ArgumentError, match="must be a Logger"):
        wigwag.set_logger(print)


@pytest.mark.jobs("cpu2")
def test_a_torch_rank_logs_while_its_main_thread_waits_in_a_collective(me: Rank) -> None:
    os.environ["WIGWAG_LOG"] = "error"
    try:
        other = dist.new_group()
    finally:
        del os.environ["WIGWAG_LOG"]
    heard = me.folder / "heard"
    if me.rank == 0:
        wigwag.set_logger(logger_that_calls(lambda record: heard.write_text(record.getMessage())))
    me.barrier()
    if me.rank == 1:
        other.abort()  # rank 0's mesh thread logs this
        wait_until(heard.exists)
    dist.barrier()
    wigwag.set_logger(None)
    if me.rank == 0:
        assert heard.read_text().startswith('rank 0 in group "1" [0, 1]: rank 1 ')


def test_what_a_stuck_logger_has_no_room_for_goes_to_stderr(
    capfd: pytest.CaptureFixture[str],
) -> None:
    released, texts = threading.Event(), []

    def handle(record: logging.LogRecord) -> None:
        released.wait()
        texts.append(record.getMessage())
        if len(texts) == 1:
            raise ZeroDivisionError

    wigwag.set_logger(logger_that_calls(handle))
    for number in range(100):
        log(f"<{number}>" + "." * 4000)
    released.set()
    wigwag.set_logger(None)
    printed = capfd.readouterr().err
    assert 1 < len(texts) < 100 and "ZeroDivisionError" in printed
    assert sorted(map(int, re.findall(r"<(\d+)>", "".join(texts) + printed))) == [*range(100)]


def test_no_process_loses_a_message_at_its_end_or_gets_its_parents() -> None:
    body = """
        import logging, multiprocessing, os, sys, time, wigwag
        class Slow(logging.Handler):
            def emit(self, record):
                time.sleep(0.02)
                name = record.getMessage().split("<")[1].split(">")[0]
                os.write(1, f"{name} {name.endswith(str(os.getpid()))}\\n".encode())
        def log(who):
            for _ in range(3):
                options = wigwag.Options(log="error")
                alone = wigwag.Communicator(wigwag.MemoryStore(), 0, 1, options)
                alone.abort(f"<{who} {os.getpid()}>")
        logging.getLogger("wigwag").addHandler(Slow())
        wigwag.set_logger()
        log("before")
        if os.fork() == 0:
            sys.exit(log("forked"))
        child = multiprocessing.get_context("fork").Process(target=log, args=["process"])
        child.start()
        child.join()
        os.wait()
        log("last")
        assert "torch" not in sys.modules
    """
    ((status, output),) = outcomes(launch("-c", textwrap.dedent(body)))
    lines = sorted(re.sub(r" \d+", "", output).splitlines())
    names = ["before", "forked", "last", "process"]
    assert (status, lines) == (0, [f"{name} True" for name in names for _ in range(3)])
