"""Failures and quirks of the real servers, tested by attaching to them with a MoE model."""

import asyncio
import contextlib
import socket

import aiohttp
import psutil
import pytest
from aiohttp import web
from safetensors.torch import load_file, save_file

from tailrace.core.errors import RunError
from tailrace.core.records import Origin, WeightUpdate
from tailrace.dataflow.weights import flat
from tailrace.engines.conformance.bench import Bench, flat_weights, probe_of
from tailrace.engines.servers.client import KEY_VARIABLE
from tests.support.runs import assert_logprobs_match_the_exports, assert_the_weights_moved
from tests.support.servers import PYTHONS

pytestmark = [pytest.mark.servers, pytest.mark.timeout(900)]
FAILED_FLUSH = {
    "/flush_cache": lambda: web.Response(status=400, text="Flush cache failed."),
    "/reset_prefix_cache": lambda: web.json_response({"success": False}),
}


class Traps:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with contextlib.closing(Bench(cls.kind, experts=True, python=PYTHONS[cls.kind])) as owner:
            owner.run(owner.engine.start())
            yield owner.engine

    @pytest.fixture
    def attach(self, server, monkeypatch):
        monkeypatch.setenv(KEY_VARIABLE, server._key)
        with contextlib.ExitStack() as benches:
            yield lambda url=server._url: benches.enter_context(
                contextlib.closing(Bench(self.kind, experts=True, url=url))
            )

    def test_it_listens_on_loopback_only_and_shows_no_key(self, server):
        root = psutil.Process(server.pids()[0])
        for process in [root, *root.children(recursive=True)]:
            addresses = {each.laddr.ip for each in process.net_connections()}
            assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
            assert server._key not in " ".join(process.cmdline())

    def test_fused_experts_arrive_by_file_and_in_many_buckets(self, attach, monkeypatch):
        monkeypatch.setattr(flat, "BUCKET_BYTES", 40_000)
        bench = attach()
        bench.run(bench.start())
        for transport in ("collective", "file"):
            bench.run(bench.update(transport))
            bench.assert_true(bench.run(bench.ask(list(range(10, 40)), 8)))

    def test_a_tensor_that_is_not_sent_shows_although_the_server_had_it(self, attach):
        first = attach()
        first.run(first.start())
        bench = attach()
        bench.run(bench.engine.start())
        tensors = dict(bench.model(0).named_parameters())
        # From the source's file too, or the update would carry that copy of it.
        stored = load_file(path := bench.folder / "model/model.safetensors")
        for each in (tensors, stored):
            del each["model.layers.1.self_attn.o_proj.weight"]
        path.unlink()
        save_file(stored, path, {"format": "pt"})
        weights = flat.FlatWeights.copy_of(tensors, "float32", Origin(bench.spec.model.folder))
        source, probe = bench.broadcaster.sources[0], probe_of(bench.model(0))

        async def sync():
            fetch = bench.engine.fetch(WeightUpdate(0, weights.layout, 0, source, probe))
            await asyncio.gather(fetch, asyncio.to_thread(bench.broadcaster.send, weights))

        for work in (sync(), bench.ask([1, 5], 4)):
            with pytest.raises(RunError, match="does not hold version 0 of Qwen3MoeForCausalLM"):
                bench.run(work)

    def test_a_failed_flush_ends_the_engine(self, server, attach):
        listener, failing = socket.create_server(("127.0.0.1", 0)), []
        bench = attach(f"http://127.0.0.1:{listener.getsockname()[1]}")

        async def relay(request):
            if failing and request.path in FAILED_FLUSH:
                return FAILED_FLUSH[request.path]()
            url, data = server._url + request.path_qs, await request.read()
            async with aiohttp.request(
                request.method, url, data=data, headers=request.headers
            ) as real:
                return web.Response(status=real.status, body=await real.read())

        async def scenario():
            runner = web.ServerRunner(web.Server(relay))
            await runner.setup()
            await web.SockSite(runner, listener).start()
            await bench.start()
            failing.append(True)
            for work in (bench.update("file"), bench.ask([1, 5], 4), bench.engine.watch()):
                with pytest.raises(RunError, match=r"refused /(flush_cache|reset_prefix_cache)"):
                    await work
            await runner.cleanup()

        bench.run(scenario())

    def test_a_run_attaches_to_a_server_that_an_earlier_one_left_paused(self, server, new_job):
        job = new_job(server._spec.model.folder).run(
            f"engine={{kind='{self.kind}', urls=['{server._url}']}}",
            "lora={rank=4, merge_exports=true}",
            "train={steps=4, lr=1e-2}",
            "run={export_every=1, record_samples=true}",
            env={KEY_VARIABLE: server._key, "http_proxy": "http://127.0.0.1:9"},
        )
        assert "merged weights by collective" in job.out
        assert_logprobs_match_the_exports(job)
        assert_the_weights_moved(job)

    def test_an_engine_whose_sender_dies_in_mid_transfer_serves_nothing(self, attach, monkeypatch):
        monkeypatch.setattr(flat, "BUCKET_BYTES", 40_000)
        bench = attach()
        bench.run(bench.start())
        weights = flat_weights(bench.model(1))
        update = WeightUpdate(1, weights.layout, 0, bench.broadcaster.sources[0])

        async def scenario():
            fetch = asyncio.create_task(bench.engine.fetch(update))
            first = next(bench.broadcaster._parts(weights))
            await asyncio.to_thread(bench.broadcaster._group.broadcast, first)
            bench.broadcaster._group = None  # Its sockets close, as at its death.
            for work in (fetch, bench.ask([1, 5], 4)):
                with pytest.raises(RunError, match="update_weights"):
                    await work

        bench.run(scenario())


class TestSGLang(Traps):
    kind = "sglang"


class TestVLLM(Traps):
    kind = "vllm"
