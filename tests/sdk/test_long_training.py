"""A training job keeps every step through callers that race, give up, and outlive their server."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelserve_client as sdk
from harness import serve, wait_until

RNG = np.random.default_rng(0)
START = [RNG.standard_normal(shape, np.float32) / 8 for shape in [(500, 96), *[(96, 96)] * 6]]
# With one batch for all, the weights depend only on how many steps were taken.
BATCH = {"ids": RNG.integers(400, size=512), "labels": RNG.integers(96, size=512), "rate": 1e-4}


class Job:
    """Its step is long enough to be stored, and returns how many steps came before it."""

    def __init__(self, ks, name):
        self.ks = ks
        self.count = ks.variable(f"{name}.count", np.array(0))
        self.weights = [ks.variable(f"{name}.{n}", each) for n, each in enumerate(START)]
        self.step = p = sdk.Program()
        h = p.embedding(self.weights[0], p.input("ids", "int64", ["batch"]))
        for weight in self.weights[1:]:
            h = p.tanh(h @ weight)
        loss = p.reduce_mean(p.softmax_cross_entropy(h, p.input("labels", "int64", ["batch"])))
        rate = p.input("rate")
        for weight, grad in zip(self.weights, p.gradients(loss, self.weights), strict=True):
            p.adam(weight, grad, learning_rate=rate, epsilon=1e-5)
        p.assign(self.count, p.add(self.count, 1, out_dtype="int64"))
        p.output(before=p.cast(self.count, dtype="int64"))
        self.confirmed, self.unanswered = [], []

    def train(self, done):
        while not done.is_set():
            try:
                self.confirmed.append(int(self.ks.run(self.step, BATCH).before))
            except sdk.Conflict as error:
                if error.code != "already_applied":  # its reply was lost with the server
                    raise
                self.confirmed.append(error.details["variables"][self.count.name]["version"] - 2)

    def give_up(self, done):
        rng = random.Random(0)
        while not done.wait(0.01):
            with sdk.Client(self.ks.url, timeout=rng.uniform(0.001, 0.03), retry_for=0) as ks:
                try:
                    self.confirmed.append(int(ks.run(self.step, BATCH).before))
                except (sdk.TimedOut, sdk.Unavailable) as error:
                    self.unanswered.append(error)

    def advance(self, steps, callers):
        goal = len(self.confirmed) + steps
        wait_until(lambda: len(self.confirmed) >= goal or any(c.done() for c in callers), "steps")

    def steps_taken(self):
        """Checks that all its variables, and their moments, are those of that one step."""
        steps = int(self.count.read())
        described = {each["name"]: each for each in self.ks.tensors()}
        for weight in self.weights:
            assert described[weight.name]["adam"]["steps"] == steps
            assert described[weight.name]["version"] == steps + 1
        calm = Job(self.ks, f"calm.{self.count.name}.{steps}")
        for _ in range(steps):
            self.ks.run(calm.step, BATCH)
        for got, want in zip(self.weights, calm.weights, strict=True):
            assert_allclose(got.read(), want.read(), rtol=0, atol=BATCH["rate"] / 20)
        return steps


@contextlib.contextmanager
def calling(*callers):
    done = threading.Event()
    with ThreadPoolExecutor(len(callers)) as pool:
        try:
            yield [pool.submit(caller, done) for caller in callers]
        finally:
            done.set()


def test_racing_and_impatient_callers_lose_nothing_across_a_restart(tmp_path):
    flags = "--data-dir", tmp_path, "--checkpoint-interval", 0.05
    with contextlib.ExitStack() as servers:
        port = servers.enter_context(serve(*flags)).port
        ks = sdk.Client(f"http://127.0.0.1:{port}", retry_for=60)
        jobs = a, b = Job(ks, "a"), Job(ks, "b")
        with calling(a.train, a.train, b.train) as patient:
            with calling(a.give_up, b.give_up) as impatient:
                a.advance(15, patient)
                servers.close()
                servers.enter_context(serve(*flags, port=port))
                a.advance(15, patient)
            a.advance(5, patient)  # by when every abandoned step has ended
        for caller in *patient, *impatient:
            caller.result()
        for job in jobs:
            assert job.step._stored and len(set(job.confirmed)) == len(job.confirmed)
            steps = job.steps_taken()
            assert max(job.confirmed) < steps <= len(job.confirmed) + len(job.unanswered)


def test_after_a_crash_a_job_goes_on_from_one_whole_step(tmp_path):
    with serve("--data-dir", tmp_path, "--checkpoint-interval", 0.02) as server:
        job = Job(sdk.Client(server.url, retry_for=0), "job")
        with calling(job.train, job.train, job.give_up) as callers:
            job.advance(5, callers)
            saved = job.ks.checkpoint()["variables"][job.count.name]["version"] - 1
            job.advance(10, callers)
            server.process.kill()
            server.process.wait()
    with serve("--data-dir", tmp_path, port=server.port):
        with pytest.raises(sdk.VariableRolledBack):
            job.ks.run(job.step, BATCH)
        for variable in job.count, *job.weights:
            variable.reattach()
        resumed = int(job.ks.run(job.step, BATCH).before)
        assert saved <= resumed == job.steps_taken() - 1
