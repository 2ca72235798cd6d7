"""Run one kernel call on several threads, which claim batches of its work one by one.

Each starts on a contiguous share of its own, which an earlier call may have left in its core's
cache, and then helps with the others' shares.

A thread waits a moment for the next call and then ends, so there is no pool to break after a fork.
The calling thread works too, and waits only for batches that are claimed: on a busy machine a new
thread may not start for milliseconds. The shared state, the *team*, is freed by its last user.
"""

from __future__ import annotations

from draster._kernels.cpu.emit import Code, Int, Variable, inline
from draster._kernels.cpu.layout import (
    C_INT,
    CALL_WORDS,
    FIRST,
    LINE_BYTES,
    MAILBOXES,
    SCRATCH,
    SCRATCH_BYTES,
    STOP,
)

# A team has a cache line of these words, and then a line for each thread's share.
_KERNEL, _CALL, _BATCHES, _THREADS, _OWN_NUMBER, _MAIL, _DONE, _MEMBERS = range(8)
_CLAIMED, _NUMBER = range(2)
_NOBODY, _WAITING = 0, 1  # in a mailbox, which otherwise holds the address of a share
_SPINS = 2**19  # about 200 microseconds, before the caller starts to sleep or a thread ends
_SLEEP_MICROSECONDS = 50


def launch(
    entry: int, mail: int, kernel: int, call: int, batches: int, threads: int, pool: int, own: int
) -> int:
    """Run `kernel` over the call's range, in `batches`. Each thread has its own scratch.

    `entry` is `serve`, and `mail` has a line for each of the process's `MAILBOXES`. `pool` and
    `own` are 0, or OpenMP's `GOMP_parallel` and `omp_get_thread_num`.
    """
    return _launch(entry, mail, kernel, call, batches, threads, pool, own)


def serve(share: int) -> int:
    return _serve(share)


def work(team: int, number: int) -> int:
    return _work(team, number)


@inline
def _launch(code: Code, *arguments: Int) -> None:
    entry, mail, kernel, call, batches, threads, pool, own = arguments
    team = code.call_c("calloc", threads + 1, LINE_BYTES)
    for case in code.first_of([team.equals(0), pool.differs(0), pool.equals(0)]):
        if case == 0:
            code.call_address(kernel, call)
            continue
        team[_KERNEL], team[_CALL], team[_BATCHES] = kernel, call, batches
        team[_THREADS], team[_OWN_NUMBER], team[_MAIL] = threads, own, mail
        team[_MEMBERS] = threads + 1  # the caller leaves twice: as a worker, and after waiting
        if case == 1:  # it returns when all have left, and may have started fewer than asked
            code.call_address(pool, entry, _share(team, 0), threads, threads * 0)
            code.call_c("free", team)
        else:
            _run_on_own_threads(code, entry, team)


def _share(team: Int, number: Int | int) -> Int:
    return team + (number + 1) * LINE_BYTES


def _mailbox(code: Code, team: Int, number: Int) -> Int:
    return team[_MAIL] + code.min(number, MAILBOXES - 1) * LINE_BYTES


def _run_on_own_threads(code: Code, entry: Int, team: Int) -> None:
    thread = code.stack(1)
    with code.loop(1, team[_THREADS]) as number:
        (share := _share(team, number))[_NUMBER] = number
        found = code.atomic_replace(_mailbox(code, team, number), _WAITING, share)
        with code.when(found.differs(_WAITING)):
            error = code.call_c("pthread_create", thread, 0, entry, share) & C_INT
            with code.either(error.equals(0)) as (started, refused):
                with started:
                    code.call_c("pthread_detach", thread[0])
                with refused:
                    _leave(code, team)
    code.call_c("draster_work", team, 0)
    with code.escapable() as escape, code.loop(0, 2**62) as attempt:
        with code.when(code.atomic_load(team + 8 * _DONE).equals(team[_BATCHES])):
            escape()
        with code.when(attempt > _SPINS):
            code.call_c("usleep", _SLEEP_MICROSECONDS)
    _leave(code, team)


@inline
def _serve(code: Code, first: Int) -> None:
    share = Variable(code, first)
    with code.escapable() as end, code.loop(0, 2**62):
        number = share.get()[_NUMBER]
        team = share.get() - (number + 1) * LINE_BYTES
        with code.when(team[_OWN_NUMBER].differs(0)):
            code.call_c("draster_work", team, code.call_address(team[_OWN_NUMBER]) & C_INT)
            end()
        mailbox = _mailbox(code, team, number)  # now, since the work may free the team
        code.call_c("draster_work", team, number)
        with code.when(code.atomic_replace(mailbox, _NOBODY, _WAITING).differs(_NOBODY)):
            end()
        with (
            code.escapable() as called,
            code.loop(0, _SPINS),
            code.when(code.atomic_load(mailbox).differs(_WAITING)),
        ):
            called()
        share.set(code.atomic_replace(mailbox, _WAITING, _NOBODY))
        with code.when(share.get().equals(_WAITING)):
            end()
        code.atomic_replace(mailbox, share.get(), _NOBODY)


@inline
def _work(code: Code, team: Int, number: Int) -> None:
    mine, (kernel, call, batches, threads) = code.stack(CALL_WORDS), team.words(4)
    with code.loop(number, number + threads) as turn:
        owner = code.select(turn < threads, turn, turn - threads)
        first, stop = (_cut(code, batches, threads, n) for n in (owner, owner + 1))
        with code.escapable() as escape, code.loop(first, stop):
            batch = first + code.atomic_add(_share(team, owner) + 8 * _CLAIMED, 1)
            with code.when(batch >= stop):
                escape()
            code.store(mine, code.load(call, 8 * CALL_WORDS))
            mine[FIRST] = _cut(code, call[STOP], batches, batch)
            mine[STOP] = _cut(code, call[STOP], batches, batch + 1)
            mine[SCRATCH] += number * call[SCRATCH_BYTES]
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
