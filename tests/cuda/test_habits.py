"""The smaller things that scripts ask of `torch.cuda`."""

HABITS = """
    import inspect, warnings, pytest, torch
    from torch import nn
    from torch.testing import assert_close

    assert torch.cuda.FloatTensor(2, 3).shape == (2, 3) and torch.cuda.FloatTensor(2).is_cuda
    ids = torch.cuda.LongTensor([[1, 2]])
    assert isinstance(ids, torch.cuda.LongTensor) and not isinstance(ids, torch.cuda.IntTensor)
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"
    edges = torch.cuda.sparse.FloatTensor(ids, torch.ones(2).cuda(), torch.Size([3]))
    assert edges.to_dense().tolist() == [0, 1, 1]
    assert edges.type() == "torch.cuda.sparse.FloatTensor"
    assert isinstance(edges, torch.cuda.sparse.FloatTensor)
    assert not isinstance(edges, torch.cuda.FloatTensor)
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    assert isinstance(torch.ones(1), torch.cuda.DoubleTensor)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"

    torch.cuda.profiler.start(), torch.cuda.cudart().cudaProfilerStop()
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
        torch.cuda.default_generators[0].manual_seed(3)
    assert torch.cuda.initial_seed() == 3
    assert torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] > 0

    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        ids.sum().item()
    torch.cuda.set_sync_debug_mode(1)
    with pytest.warns(UserWarning, match="synchronizing"):
        assert ids.sum().item() == 3
    torch.cuda.set_sync_debug_mode("default")

    for devices in ([0], None):
        model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).cuda(), torch.randn(5, 4)
        outs = nn.DataParallel(model, devices)(x), model(x.cuda())
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(y.square().sum(), model.parameters()) for y in outs))

    stream, state = torch.cuda.Stream(), torch.cuda.get_rng_state()
    given = dict(
        device=0, peer_device=1, seed=0, fraction=1.0, debug_mode=0, new_state=state, obj=ids,
        new_states=[state], stream=stream, size=8, mem_ptr=0, res=0, allocator=None, pool=None,
        data_ptr=0, stream_ptr=0, path_to_so_file="", alloc_fn_name="", free_fn_name="", code=0,
    )
    # Graphs have tests of their own, and the rest are errors and constants.
    others = "graph make_graphed_callables DeferredCudaCallError cudaStatus".split()
    for name in set(torch.cuda.__all__) - {*others}:
        value = getattr(torch.cuda, name)
        if not callable(value):
            continue
        is_class = inspect.isclass(value) and inspect.isfunction(value.__init__)
        is_typed = name.endswith("Tensor")
        function = value.__init__ if is_class else (lambda: None) if is_typed else value
        parameters = [*inspect.signature(function).parameters.values()]
        parameters = parameters[is_class:]
        try:
            value(*[given.get(p.name) for p in parameters if p.default is p.empty and p.kind < 2])
        except RuntimeError as error:
            assert "habits.py:" in str(error) and "needs an NVIDIA GPU; " in str(error), name
    with pytest.raises(RuntimeError, match="nccl.version needs .* torch.distributed"):
        torch.cuda.nccl.version()
    print("all done")
"""


def test_each_name_works_or_names_the_line_and_the_alternative(shell):
    shell.write("habits.py", HABITS)
    assert "all done" in shell("run", "habits.py", TORCH_PJRT_DEVICE_COUNT=2)
