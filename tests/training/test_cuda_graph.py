"""`CudaGraphStep` with a fake capture. tests/gpu/ covers the real one."""

import weakref

import pytest
import torch

from steadfit.training import cuda_graph
from tests.support.builders import TrainingHarness

STOCHASTIC_PARAMS = {"batch_size": 50, "dropout": 0.3, "augment": {"flip": True, "erase": 0.3}}


@pytest.fixture
def graph_run(prepared_dataset):
    run = TrainingHarness(prepared_dataset, **STOCHASTIC_PARAMS)
    run.config = run.config.model_copy(update={"cuda_graph": True})
    return run


@pytest.mark.parametrize("capture_succeeds", [True, False])
def test_capture_does_not_change_weights(
    prepared_dataset, graph_run, monkeypatch, capsys, capture_succeeds
):
    def capture_fake_graph(function):
        function()  # like the warmup before a real capture
        if not capture_succeeds:
            raise RuntimeError("operation not permitted when stream is capturing")
        return function

    monkeypatch.setattr(cuda_graph, "capture_cuda_graph", capture_fake_graph)
    graph_run.fit()
    eager_run = TrainingHarness(prepared_dataset, **STOCHASTIC_PARAMS).fit()
    assert graph_run.get_weight_bytes() == eager_run.get_weight_bytes()
    assert ("running in eager mode" in capsys.readouterr().out) != capture_succeeds


def test_failed_capture_releases_graphs_and_gradients(graph_run, monkeypatch):
    class FakeGraph:
        def replay(self):
            return self.function()

    live_graphs, snapshots = weakref.WeakSet(), []

    def capture_fake_graph(function):
        live_graphs.add(graph := FakeGraph())
        graph.function = function
        if len(live_graphs) == 2:  # the graph for an epoch's last, smaller batch
            function()
            raise torch.OutOfMemoryError("out of memory")
        return graph.replay

    def record_live_objects():
        has_gradients = any(p.grad is not None for p in graph_run.model.parameters())
        snapshots.append((len(live_graphs), has_gradients))

    monkeypatch.setattr(cuda_graph, "capture_cuda_graph", capture_fake_graph)
    monkeypatch.setattr(torch.cuda, "empty_cache", record_live_objects)
    graph_run.fit()
    assert snapshots == [(0, False)]
