"""Finding and waiting for the processes that a test has started."""

import contextlib
import socket
import time

import psutil


def wait_until(condition, explain=str, deadline_s=300, every_s=0.02):
    """Returns what `condition` gives, once that is true."""
    deadline = time.monotonic() + deadline_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out; {explain()}"
        time.sleep(every_s)
    return value


def marked(variable, marker):
    """Every live process that has inherited this value."""
    return [
        process
        for process in psutil.process_iter(["environ", "status", "name", "cmdline"])
        if (process.info["environ"] or {}).get(variable) == marker
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def kill_until_gone(find):
    """All are stopped first, so that none can react to another's end."""
    while processes := find():
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)


def signal_all(owner, number):
    """As a scheduler does, to all processes of a job or a daemon. The youngest get it first."""
    processes = owner.processes()[::-1]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return processes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def addresses(processes):
    """All that they listen on or are connected to."""
    found = set()
    for process in processes:
        try:
            ends = [end for each in process.net_connections() for end in (each.laddr, each.raddr)]
        except psutil.NoSuchProcess:
            continue
        found |= {end.ip.removeprefix("::ffff:") for end in ends if end}
    return found
