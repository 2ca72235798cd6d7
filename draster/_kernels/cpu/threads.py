"""Run a job on several threads, which claim its slabs one by one.

Threads live for one call, so nothing can go wrong after a fork or between callers. The caller
works too, and waits only for slabs that are claimed: on a busy machine a new thread may not start
for milliseconds. What such a thread looks at, the *team*, is freed by the last to leave.
"""

from __future__ import annotations

from draster._kernels.cpu.emit import Code, Int, inline
from draster._kernels.cpu.layout import C_INT, FIRST, JOB_WORDS, SCRATCH, SCRATCH_BYTES, STOP

_KERNEL, _JOB, _SLABS, _CLAIMED, _DONE, _ARRIVED, _MEMBERS = range(7)
_SPINS = 2**18  # about 100 microseconds, before the caller starts to sleep
_SLEEP_MICROSECONDS = 50


def launch(work_address: int, kernel: int, job: int, slabs: int, threads: int) -> int:
    """Run `kernel` over the job's range, cut into `slabs`. Each thread has scratch of its own."""
    return _launch(work_address, kernel, job, slabs, threads)


def work(team: int) -> int:
    return _work(team)


@inline
def _launch(code: Code, work: Int, kernel: Int, job: Int, slabs: Int, threads: Int) -> None:
    team, thread = code.call_c("malloc", 8 * (_MEMBERS + 1)), code.stack(1)
    with code.either(team.equals(0)) as (alone, together):
        with alone:
            code.call_address(kernel, job)
        with together:
            team[_KERNEL], team[_JOB], team[_SLABS] = kernel, job, slabs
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
                with code.when(code.atomic_load(team + 8 * _DONE).equals(slabs)):
                    escape()
                with code.when(attempt > _SPINS):
                    code.call_c("usleep", _SLEEP_MICROSECONDS)
            _leave(code, team)


@inline
def _work(code: Code, team: Int) -> None:
    mine, member = code.stack(JOB_WORDS), code.atomic_add(team + 8 * _ARRIVED, 1)
    kernel, job, slabs = team.words(3)
    with code.escapable() as escape, code.loop(0, slabs):
        slab = code.atomic_add(team + 8 * _CLAIMED, 1)
        with code.when(slab >= slabs):
            escape()
        code.store(mine, code.load(job, 8 * JOB_WORDS))
        # Each slab gets the quotient, and the first few one more piece of the remainder.
        share = job[STOP] // slabs
        extra = job[STOP] - share * slabs
        mine[FIRST] = slab * share + code.min(slab, extra)
        mine[STOP] = (slab + 1) * share + code.min(slab + 1, extra)
        mine[SCRATCH] += member * job[SCRATCH_BYTES]
        code.call_address(kernel, mine)
        code.atomic_add(team + 8 * _DONE, 1)
    _leave(code, team)


def _leave(code: Code, team: Int) -> None:
    with code.when(code.atomic_add(team + 8 * _MEMBERS, -1).equals(1)):
        code.call_c("free", team)
