"""PyTorch: its CPU and CUDA allocators, and the tensors of its eager operators."""

from gpudebug.libraries.library import Adapter, Library


def _adapter() -> Adapter:
    from gpudebug.libraries.torch.adapter import TorchAdapter

    return TorchAdapter()


LIBRARY = Library(
    name="torch",
    title="PyTorch",
    adapter=_adapter,
    records_segments=True,
    raise_limit="raise the limit (torch.cuda.set_per_process_memory_fraction)",
    model_call="torch/nn/modules/module.py",
    copy_method=".clone()",
    install="install a CUDA build of torch",
    without_gpu="its CPU tensors are traced",
)
