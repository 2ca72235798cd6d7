"""Run one kernel call on several threads, which claim batches of its work one by one.

Each starts on a contiguous share of its own, which an earlier call may have left in its core's
cache, and then helps with the others' shares.

Threads live for one call, so there is no pool to break after a fork. The calling thread
works too, and waits only for batches that are claimed: on a busy machine a new thread may not start
for milliseconds. The shared state, the *team*, is therefore freed by its last user.
"""

from __future__ import annotations

from draster._kernels.cpu.emit import Code, Int, Variable, inline
from draster._kernels.cpu.layout import (
    C_INT,
    CALL_WORDS,
    FIRST,
    LINE_BYTES,
    SCRATCH,
    SCRATCH_BYTES,
    STOP,
)

# A team's words. After them, each share has a cache line that counts its claimed batches.
_KERNEL, _CALL, _BATCHES, _THREADS, _OWN_NUMBER, _DONE, _ARRIVED, _MEMBERS = range(8)
_SPINS = 2**18  # about 100 microseconds, before the caller starts to sleep
_SLEEP_MICROSECONDS = 50


def launch(
    work_address: int, kernel: int, call: int, batches: int, threads: int, pool: int, number: int
) -> int:
    """Run `kernel` over the call's range, in `batches`. Each thread has its own scratch.

    `pool` and `number` are 0, or OpenMP's `GOMP_parallel` and `omp_get_thread_num`.
    """
    return _launch(work_address, kernel, call, batches, threads, pool, number)


def work(team: int) -> int:
    return _work(team)


@inline
def _launch(
    code: Code, work: Int, kernel: Int, call: Int, batches: Int, threads: Int, pool: Int, own: Int
) -> None:
    team = code.call_c("calloc", threads + 1, LINE_BYTES)
    for case in code.first_of([team.equals(0), pool.differs(0), pool.equals(0)]):
        if case == 0:
            code.call_address(kernel, call)
            continue
        team[_KERNEL], team[_CALL], team[_BATCHES] = kernel, call, batches
        team[_THREADS], team[_OWN_NUMBER] = threads, own
        team[_MEMBERS] = threads + 1  # the caller leaves twice: as a worker, and after waiting
        if case == 1:  # it returns when all have left, and may have started fewer than asked
            code.call_address(pool, work, team, threads, threads * 0)
            code.call_c("free", team)
        else:
            _run_on_new_threads(code, work, team)


def _run_on_new_threads(code: Code, work: Int, team: Int) -> None:
    thread = code.stack(1)
    with code.loop(1, team[_THREADS]):
        error = code.call_c("pthread_create", thread, 0, work, team) & C_INT
        with code.either(error.equals(0)) as (started, refused):
            with started:
                code.call_c("pthread_detach", thread[0])
            with refused:
                _leave(code, team)
    code.call_address(work, team)
    with code.escapable() as escape, code.loop(0, 2**62) as attempt:
        with code.when(code.atomic_load(team + 8 * _DONE).equals(team[_BATCHES])):
            escape()
        with code.when(attempt > _SPINS):
            code.call_c("usleep", _SLEEP_MICROSECONDS)
    _leave(code, team)


@inline
def _work(code: Code, team: Int) -> None:
    mine, member = code.stack(CALL_WORDS), code.atomic_add(team + 8 * _ARRIVED, 1)
    kernel, call, batches, threads, own_number = team.words(5)
    home = Variable(code, member)
    with code.when(own_number.differs(0)):
        home.set(code.call_address(own_number) & C_INT)
    with code.loop(home.get(), home.get() + threads) as turn:
        share = code.select(turn < threads, turn, turn - threads)
        claimed = team + (share + 1) * LINE_BYTES
        first, stop = (_cut(code, batches, threads, n) for n in (share, share + 1))
        with code.escapable() as escape, code.loop(first, stop):
            batch = first + code.atomic_add(claimed, 1)
            with code.when(batch >= stop):
                escape()
            code.store(mine, code.load(call, 8 * CALL_WORDS))
            mine[FIRST], mine[STOP] = (
                _cut(code, call[STOP], batches, n) for n in (batch, batch + 1)
            )
            mine[SCRATCH] += member * call[SCRATCH_BYTES]
            code.call_address(kernel, mine)
            code.atomic_add(team + 8 * _DONE, 1)
    _leave(code, team)


def _cut(code: Code, count: Int, parts: Int, part: Int) -> Int:
    """Return where a part starts. Each gets the quotient, and the first few one piece more."""
    each = count // parts
    return part * each + code.min(part, count - each * parts)


def _leave(code: Code, team: Int) -> None:
    with code.when(code.atomic_add(team + 8 * _MEMBERS, -1).equals(1)):
        code.call_c("free", team)
