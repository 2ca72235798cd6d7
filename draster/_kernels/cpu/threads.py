"""Run one kernel call on several threads, which claim batches of its work one by one.

Threads live for one call, so there is no pool to break after a fork. The calling thread
works too, and waits only for batches that are claimed: on a busy machine a new thread may not start
for milliseconds. The shared state, the *team*, is therefore freed by its last user.
"""

from __future__ import annotations

from draster._kernels.cpu.emit import Code, Int, inline
from draster._kernels.cpu.layout import C_INT, CALL_WORDS, FIRST, SCRATCH, SCRATCH_BYTES, STOP

_KERNEL, _CALL, _BATCHES, _CLAIMED, _DONE, _ARRIVED, _MEMBERS = range(7)
_SPINS = 2**18  # about 100 microseconds, before the caller starts to sleep
_SLEEP_MICROSECONDS = 50


def launch(work_address: int, kernel: int, call: int, batches: int, threads: int) -> int:
    """Run `kernel` over the call's range, in `batches`. Each thread has its own scratch."""
    return _launch(work_address, kernel, call, batches, threads)


def work(team: int) -> int:
    return _work(team)


@inline
def _launch(code: Code, work: Int, kernel: Int, call: Int, batches: Int, threads: Int) -> None:
    team, thread = code.call_c("malloc", 8 * (_MEMBERS + 1)), code.stack(1)
    with code.either(team.equals(0)) as (alone, together):
        with alone:
            code.call_address(kernel, call)
        with together:
            team[_KERNEL], team[_CALL], team[_BATCHES] = kernel, call, batches
            team[_CLAIMED] = team[_DONE] = team[_ARRIVED] = 0
            team[_MEMBERS] = threads + 1  # the caller leaves twice: as a worker, and after waiting
            with code.loop(1, threads):
                error = code.call_c("pthread_create", thread, 0, work, team) & C_INT
                with code.either(error.equals(0)) as (started, refused):
                    with started:
                        code.call_c("pthread_detach", thread[0])
                    with refused:
                        _leave(code, team)
            code.call_address(work, team)
            with code.escapable() as escape, code.loop(0, 2**62) as attempt:
                with code.when(code.atomic_load(team + 8 * _DONE).equals(batches)):
                    escape()
                with code.when(attempt > _SPINS):
                    code.call_c("usleep", _SLEEP_MICROSECONDS)
            _leave(code, team)


@inline
def _work(code: Code, team: Int) -> None:
    mine, member = code.stack(CALL_WORDS), code.atomic_add(team + 8 * _ARRIVED, 1)
    kernel, call, batches = team.words(3)
    with code.escapable() as escape, code.loop(0, batches):
        batch = code.atomic_add(team + 8 * _CLAIMED, 1)
        with code.when(batch >= batches):
            escape()
        code.store(mine, code.load(call, 8 * CALL_WORDS))
        # Each batch gets the quotient, and the first few one more piece of the remainder.
        share = call[STOP] // batches
        extra = call[STOP] - share * batches
        mine[FIRST] = batch * share + code.min(batch, extra)
        mine[STOP] = (batch + 1) * share + code.min(batch + 1, extra)
        mine[SCRATCH] += member * call[SCRATCH_BYTES]
        code.call_address(kernel, mine)
        code.atomic_add(team + 8 * _DONE, 1)
    _leave(code, team)


def _leave(code: Code, team: Int) -> None:
    with code.when(code.atomic_add(team + 8 * _MEMBERS, -1).equals(1)):
        code.call_c("free", team)
