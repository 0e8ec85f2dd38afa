"""Acquisition, takeover and expiry of claims."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import psutil

from porelab.launch.claims import HEARTBEAT_TIMEOUT_S, ClaimOwner, acquire_claim, find_live_owner


def test_acquire_claim_succeeds_for_exactly_one_concurrent_owner(tmp_path):
    owners, barrier = [ClaimOwner.from_current_process() for _ in range(8)], Barrier(8)

    def acquire_after_barrier(owner):
        barrier.wait()
        return acquire_claim(tmp_path, owner)

    with ThreadPoolExecutor(8) as pool:
        for expected_number in range(1, 30):
            (claim,) = filter(None, pool.map(acquire_after_barrier, owners))
            assert claim.number == expected_number
            claim.release_ownership()


def test_claim_is_taken_over_only_after_its_process_exits(tmp_path):
    owner = ClaimOwner.from_current_process()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other_process:
        first_claim = acquire_claim(
            tmp_path,
            owner.model_copy(
                update={"pid": other_process.pid, "started": psutil.Process(other_process.pid).create_time()}
            ),
        )
        assert acquire_claim(tmp_path, owner) is None
        other_process.kill()
    assert acquire_claim(tmp_path, owner) == first_claim.successor and find_live_owner(tmp_path) == owner


def test_reused_pid_does_not_keep_a_claim_alive(tmp_path):
    owner = ClaimOwner.from_current_process()
    acquire_claim(tmp_path, owner.model_copy(update={"started": owner.started - 100}))
    assert find_live_owner(tmp_path) is None


def test_claim_from_another_host_expires_after_heartbeat_timeout(tmp_path):
    claim = acquire_claim(tmp_path, ClaimOwner.from_current_process().model_copy(update={"host": "remote-host"}))
    assert find_live_owner(tmp_path).host == "remote-host"
    os.utime(claim.path, (0, time.time() - HEARTBEAT_TIMEOUT_S - 1))
    assert find_live_owner(tmp_path) is None
