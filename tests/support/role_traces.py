"""A PyTorch snapshot of a training loop, written by hand so that it needs no PyTorch."""

import itertools
import json

import gpudebug

MIB = 1 << 20
LAYERS, WEIGHT, ACTIVATION = 3, 4 * MIB, 40 * MIB
_TORCH = "/env/lib/python3.11/site-packages/torch"


def _frames(*frames):
    return [{"filename": file, "line": line, "name": name} for file, line, name in frames[::-1]]


def _main(line):
    return "train.py", line, "<module>"


_CALL = f"{_TORCH}/nn/modules/module.py", 1789, "_call_impl"
_BACKWARD = _main(12), (f"{_TORCH}/autograd/__init__.py", 395, "backward")
_STEP = _main(13), (f"{_TORCH}/optim/optimizer.py", 530, "wrapper")


def training_snapshot(folder, steps=2, fails_at_layer=None):
    """The trace of a model with LAYERS layers under Adam, whose last step may run out of memory."""
    return gpudebug.load(write_training_snapshot(folder, steps, fails_at_layer))._trace


def write_training_snapshot(folder, steps=2, fails_at_layer=None):
    entries, live, addresses = [], {}, itertools.count(1 << 40, 64 * MIB)

    def log(action, size, **more):
        entries.append({"action": action, "size": size, "time_us": 100 * len(entries), **more})

    def allocate(size, *frames):
        live[address := next(addresses)] = size
        log("segment_alloc", size, addr=address)
        log("alloc", size, addr=address, frames=_frames(*frames))
        return address

    def free(*blocks):
        for address in blocks:
            log("free_completed", live[address], addr=address)
            log("segment_free", live.pop(address), addr=address)

    def train(is_first, fails_at):
        saved, gradients = [], []
        for layer in range(LAYERS):
            frames = _main(11), _CALL, ("net.py", 20 + layer, "forward"), _CALL
            if layer == fails_at:
                return log("oom", ACTIVATION, device_free=MIB, frames=_frames(*frames))
            saved.append(allocate(ACTIVATION, *frames))
        seed = allocate(4, *_BACKWARD, (f"{_TORCH}/autograd/__init__.py", 220, "_make_grads"))
        for _ in range(LAYERS):  # autograd's threads have no frames
            gradients.append(allocate(WEIGHT))
            free(allocate(2 * MIB), saved.pop())
        free(seed)
        for _ in range(2 * LAYERS * is_first):
            allocate(WEIGHT, *_STEP, (f"{_TORCH}/optim/adam.py", 180, "_init_group"))
        free(allocate(WEIGHT, *_STEP, (f"{_TORCH}/optim/adam.py", 540, "_single_tensor_adam")))
        free(*gradients)

    for layer in range(LAYERS):
        linear = f"{_TORCH}/nn/modules/linear.py", 106, "__init__"
        allocate(WEIGHT, _main(3), ("net.py", 10 + layer, "__init__"), linear)
    for step in range(steps):
        train(step == 0, fails_at_layer if step == steps - 1 else None)
    segments = [
        {"address": at, "total_size": n, "blocks": [{"size": n, "state": "active_allocated"}]}
        for at, n in live.items()
    ]
    path = folder / "training.json"
    path.write_text(json.dumps({"segments": segments, "device_traces": [entries]}))
    return path
