"""A lease is ended under the process that holds it."""

import signal


def test_a_release_terminates_the_process_and_its_children(host):
    program = host.python()
    lease = program.acquire("'8G', grace='1h'")
    program.do("child = subprocess.Popen(['sleep', '1h'])")
    host.run(f"release {lease}")
    assert program.process.wait() == -signal.SIGTERM
    assert "the lease was released; stopping this process (TERM now" in program.output
    assert host.end_reason(lease) == "released"


def test_a_process_that_outstays_its_time_and_grace_is_killed(host):
    program = host.python()
    program.do("_ = signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    program.send("lease = gpulease.acquire('8G', time='100ms', grace='100ms')")
    lease = program.says("its time limit").split("gpulease: lease ")[1][:8]
    assert program.process.wait(60) == -signal.SIGKILL
    assert host.end_reason(lease) == "time_limit"


def test_on_stop_can_hand_back_a_preempted_lease_and_live_on(host):
    program = host.python()
    lease = program.acquire(
        "'20G', gpus=2, priority='low', preemptible=True, grace='5m', on_stop=gpulease.Lease.release"
    )
    assert program.ask("lease.stop_reason") is None
    host.python().acquire("'8G', wait=0")
    assert program.ask("lease.stop_reason") == "preempted"
    assert host.end_reason(lease) == "preempted"
    assert program.ends() == 0


def test_the_watchdog_stops_a_process_that_takes_promised_memory(host):
    program = host.python_with_cuda()
    lease = program.acquire("'2G', gpu_ids=0")
    host.run("reserve --mem 20G --gpu-ids 0")
    program.send("allocate(8192)")
    assert "its budget there is 2.0 GiB" in program.says("promised to others")
    assert program.process.wait(60) == -signal.SIGTERM
    assert host.end_reason(lease) == "overrun"
