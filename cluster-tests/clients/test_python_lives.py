"""The Python package in programs that end, are signalled and fork."""

import asyncio
import signal
import sys

import pytest
from conftest import wait_until

import raftlog

SEND = """
import raftlog
producer = raftlog.Client().producer("t")
for number in range(20_000):
    producer.send(b"x" * 500)
"""


def stored(cluster, topic="t"):
    return sum(it["records"] for it in cluster.json("topic", "describe", topic)["partitions"])


@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("raise SystemExit(3)", 3), ("del producer; 1 / 0", 1)]
)
def test_a_program_that_never_flushes_delivers_its_records(cluster, ending, status):
    assert cluster.run_program(SEND + ending)[0] == status
    assert stored(cluster) == 20_000


def test_records_from_the_programs_last_moments_are_delivered(cluster):
    program = """
import atexit, threading
atexit.register(lambda: producer.send(b"after our own atexit"))
import raftlog
producer = raftlog.Client().producer("t")
threading.Thread(target=lambda: (threading.main_thread().join(), producer.send(b"after main"))).start()
"""
    assert cluster.run_program(program) == (0, "", "")
    assert stored(cluster) == 2


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_multiprocessing_delivers_its_records(cluster, method):
    program = f"""
import multiprocessing, raftlog
child = multiprocessing.get_context({method!r}).Process(target=exec, args=[{SEND!r}, {{}}])
child.start()
child.join()
print(child.exitcode)
"""
    assert cluster.run_program(program) == (0, "0\n", "")
    assert stored(cluster) == 20_000


def test_a_failure_that_the_program_never_saw_is_printed_and_sets_the_exit_status(cluster, tmp_path):
    program = f"""
import raftlog
unflushed = open({str(tmp_path / "own file")!r}, "w")
unflushed.write("still written")
client = raftlog.Client()
producer = client.producer("t", partition=0)
client.delete_topic("t")
producer.send(b"lost")
"""
    status, _, errors = cluster.run_program(program)
    assert status == 120 and "raftlog: 1 record for topic 't' may not have been stored" in errors
    assert (tmp_path / "own file").read_text() == "still written"

    cluster.run("topic", "create", "t")
    handled = program + "try: producer.flush()\nexcept raftlog.Error: print('seen')"
    assert cluster.run_program(handled)[:2] == (0, "seen\n")
    cluster.run("topic", "create", "t")
    status, _, errors = cluster.run_program(program + "import time; time.sleep(1); client.close()")
    assert status == 1 and "Error: 1 record for topic 't' may not have been stored" in errors


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_pool_that_is_terminated_delivers_its_records(cluster, tmp_path, method):
    (tmp_path / "pool.py").write_text(f"""
import multiprocessing, raftlog
def send(number):
    global producer
    producer = producer or raftlog.Client().producer("t")
    producer.send(b"x" * 500)
producer = None
if __name__ == "__main__":
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        pool.map(send, range(20_000))
""")
    program = f"import runpy; runpy.run_path({str(tmp_path / 'pool.py')!r}, run_name='__main__')"
    assert cluster.run_program(program) == (0, "", "")
    assert stored(cluster) == 20_000


# The interpreter notes this signal, and nothing wakes the main thread. So it is with one that
# arrives just before that thread blocks.
SIGTERM_TO_ANOTHER_THREAD = """
import signal, threading
threading.Timer(0.5, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
"""


def test_a_blocked_child_of_multiprocessing_never_misses_its_sigterm(cluster):
    blocked = SEND + SIGTERM_TO_ANOTHER_THREAD + "threading.Event().wait()"
    program = f"""
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=exec, args=[{blocked!r}, {{}}])
child.start()
child.join()
print(child.exitcode)
"""
    assert cluster.run_program(program) == (0, f"{-signal.SIGTERM}\n", "")
    assert stored(cluster) == 20_000


def test_an_idle_worker_never_misses_a_signal(cluster):
    cluster.run("subscription", "create", "jobs", "crew")
    assert cluster.run_program(WORKER + SIGTERM_TO_ANOTHER_THREAD + "work()") == (0, "", "")


ASYNCIO = """
import asyncio, os, signal, sys, raftlog.aio
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
async def send(client):
    producer = await client.producer("t")
    for number in range(20_000):
        await producer.send(b"x" * 500)
        if number == 10_000:
            await asyncio.sleep(0)
async def until_signalled():
    async with raftlog.aio.Client() as client:
        await send(client)
        asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGTERM)
        await asyncio.sleep(99)
"""


@pytest.mark.parametrize("main", ["send(raftlog.aio.Client())", "until_signalled()"])
def test_asyncio_delivers_queued_records_while_it_cancels_its_tasks(cluster, main):
    assert cluster.run_program(f"{ASYNCIO}asyncio.run({main})") == (0, "", "")
    assert stored(cluster) == 20_000


def test_an_event_loop_that_stops_before_its_records_are_sent_fails_the_program(cluster):
    main = "asyncio.new_event_loop().run_until_complete(send(raftlog.aio.Client()))"
    status, _, errors = cluster.run_program(ASYNCIO + main)
    assert status == 120 and "records for topic 't' may not have been stored" in errors


@pytest.mark.parametrize("step", ["producer.send(b'x')", "producer.send(b'x').result()", "client.topics()"])
def test_a_signal_handler_may_send_and_flush_whatever_it_interrupts(cluster, step):
    program = f"""
import signal, raftlog
client = raftlog.Client()
producer, marks = client.producer("t"), []
def on_alarm(*_):
    receipt = producer.send(b"mark", tag="mark")
    producer.flush()
    start = raftlog.Start(receipt.result(0).offset)
    marks.append(client.read("t", start, partition=receipt.partition)[0].tag)
    if len(marks) < 200:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + len(marks) % 7 / 5000)
signal.signal(signal.SIGALRM, on_alarm)
signal.setitimer(signal.ITIMER_REAL, 0.001)
while len(marks) < 200:
    {step}
print(set(marks))
"""
    assert cluster.run_program(program) == (0, "{'mark'}\n", "")


def test_a_forked_child_is_refused_at_once_unless_its_parent_had_made_no_call(cluster):
    program = """
import os, sys, raftlog
def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except RuntimeError as error:
            print(str(error)[:16])
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
with raftlog.Client() as client:
    in_child(lambda: client.producer("t").send(b"child"))
    with client.producer("t") as producer:
        producer.send(b"parent")
        for work in (lambda: producer.send(b"lost"), client.topics, raftlog.Client):
            in_child(work)
        producer.send(b"parent")
"""
    assert cluster.run_program(program)[:2] == (0, "0\n" + "a forked process\n0\n" * 3)
    assert sorted(cluster.run("read", "t").split()) == ["child", "parent", "parent"]


def test_grpc_starts_no_thread_in_a_forked_child(cluster):
    program = """
import os, raftlog
with raftlog.Client() as client:
    client.topics()
    if os.fork() == 0:
        print(len(os.listdir("/proc/self/task")), os.environ.get("GRPC_ENABLE_FORK_SUPPORT"), flush=True)
        os._exit(0)
    os.wait()
"""
    assert cluster.run_program(program)[:2] == (0, "1 None\n")


def test_a_child_that_is_forked_while_a_client_connects_does_not_crash(cluster):
    program = """
import os, time, raftlog
statuses = set()
for attempt in range(200):
    with raftlog.Client() as client:
        client.producer("t").send(b"x")
        time.sleep(attempt / 40_000)
        if (child := os.fork()) == 0:
            time.sleep(0.003)
            os._exit(0)
        statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(statuses)
"""
    assert cluster.run_program(program)[:2] == (0, "{0}\n")
    assert stored(cluster) == 200


def test_gevent_works_with_real_threads_and_is_refused_without(cluster):
    patch = "from gevent import monkey; monkey.patch_all(thread={})"
    status, _, errors = cluster.run_program(patch.format(True) + SEND)
    assert status == 1 and "patch with thread=False" in errors
    assert cluster.run_program(patch.format(False) + SEND + "producer.flush()") == (0, "", "")
    assert stored(cluster) == 20_000


def test_a_web_proxy_is_not_used(cluster):
    proxies = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], "http://127.0.0.1:1")
    program = "import raftlog; print(len(raftlog.Client(timeout=5).topics()))"
    assert cluster.run_program(program, no_proxy="", **proxies) == (0, "4\n", "")


WORKER = """
import asyncio, logging, os, signal, sys, threading, time, raftlog, raftlog.aio
logging.disable()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
def note(job):
    os.write(1, b"%d\\n" % job.record.offset)
    return 1.5 if job.record.offset == 0 else 0.01
def work():
    raftlog.Client().worker("jobs", "crew", concurrency=4).run(lambda job: time.sleep(note(job)))
async def work_async():
    await raftlog.aio.Client().worker("jobs", "crew", concurrency=4).run(lambda job: asyncio.sleep(note(job)))
"""


@pytest.mark.parametrize(
    ("main", "ending"),
    [
        ("work()", signal.SIGTERM),
        ("work()", signal.SIGINT),
        ("threading.Thread(target=work, daemon=True).start(); time.sleep(99)", signal.SIGTERM),
        ("asyncio.run(work_async())", signal.SIGTERM),
        ("asyncio.run(work_async())", signal.SIGINT),
    ],
)
def test_jobs_whose_handler_never_ran_keep_their_attempts(cluster, main, ending):
    cluster.run("subscription", "create", "jobs", "crew", "--max-attempts", "1", "--lease", "1h")
    cluster.run("append", "jobs", text="job\n" * 2000)
    worker = cluster.start_program(WORKER + main)
    ran = [worker.stdout.readline() for _ in range(20)]
    worker.send_signal(ending)
    ran = {int(offset) for offset in [*ran, *worker.stdout]}
    worker.wait()

    attempts = {}
    with raftlog.Client(cluster.addresses(17400)) as client:
        successor = client.worker("jobs", "crew", concurrency=50)

        def handle(job):
            attempts[job.record.offset] = job.attempt
            if len(attempts) == 2000 - len(ran):
                successor.stop()

        successor.run(handle)
    assert attempts == dict.fromkeys(set(range(2000)) - ran, 1)


def test_a_worker_goes_on_after_the_main_thread_has_ended(cluster):
    cluster.run("subscription", "create", "jobs", "crew", "--max-attempts", "1")
    worker = cluster.start_program(WORKER + "threading.Thread(target=work).start()")
    cluster.run("append", "jobs", text="job\n" * 100)
    assert {int(worker.stdout.readline()) for _ in range(100)} == set(range(100))
    wait_until(lambda: cluster.json("subscription", "describe", "jobs", "crew")["positions"] == [100])
    assert cluster.json("subscription", "describe", "jobs", "crew")["dead_letters"] == 0


def test_whatever_a_handler_raises_is_logged_and_retried(cluster, caplog):
    kinds = [
        SystemExit,
        KeyboardInterrupt,
        asyncio.CancelledError,
        GeneratorExit,
        StopIteration,
        BaseException,
    ]
    with raftlog.Client(cluster.addresses(17400)) as client:
        client.put_subscription("jobs", "s", backoff=[0])
        client.append("jobs", [raftlog.Record(b"job") for _ in kinds])
        worker, done = client.worker("jobs", "s"), []

        def handle(job):
            if job.attempt == 1:
                raise kinds[job.record.offset]
            done.append(job.record.offset)
            if len(done) == len(kinds):
                worker.stop()

        worker.run(handle)
    assert [record.exc_info[0] for record in caplog.records if record.name == "raftlog"] == kinds


def test_a_handler_that_would_never_run_is_refused(cluster):
    def generator(job):
        yield sys.exit()

    async def coroutine(job):
        pass

    with raftlog.Client(cluster.addresses(17400)) as client:
        client.put_subscription("jobs", "s", max_attempts=1)
        client.append("jobs", [raftlog.Record(b"job")])
        for handler in (generator, lambda job: coroutine(job)):
            with pytest.raises(TypeError):
                client.worker("jobs", "s").run(handler)
        details = client.subscription("jobs", "s")
        assert (details.dead_letters, list(details.positions)) == (0, [0])
