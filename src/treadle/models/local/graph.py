"""Builds an ONNX graph whose large weights go straight to a file beside it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_RUNTIME_DOMAIN = "com.microsoft"
_RUNTIME_OPERATORS = ("MatMulNBits", "GroupQueryAttention")
_ALIGNMENT = 65536  # lets every system map the weights into memory


class Graph:
    """Values are known by name: each method returns the name of the one that it adds."""

    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, kind: int, shape: Sequence[str | int]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, shape: Sequence[str | int]) -> str:
        self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def op(self, kind: str, *inputs: str, also: Sequence[str] = (), name: str = "", **attributes: Any) -> str:
        """`also` names the operator's further outputs."""
        name = name or f"t{len(self._nodes)}"
        domain = _RUNTIME_DOMAIN if kind in _RUNTIME_OPERATORS else ""
        self._nodes.append(helper.make_node(kind, inputs, [name, *also], domain=domain, **attributes))
        return name

    def constant(self, value: NDArray[Any]) -> str:
        self._constants.append(numpy_helper.from_array(value, f"w{len(self._constants)}"))
        return self._constants[-1].name

    def stored(self, kind: int, shape: Sequence[int], pieces: Iterable[NDArray[Any]]) -> str:
        """A constant that is written piece by piece."""
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        offset = self._data.tell()
        length = sum(self._data.write(np.ascontiguousarray(piece).data) for piece in pieces)
        name = f"w{len(self._constants)}"
        tensor = TensorProto(name=name, dims=shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        for key, value in ("location", Path(self._data.name).name), ("offset", offset), ("length", length):
            tensor.external_data.add(key=key, value=str(value))
        self._constants.append(tensor)
        return name

    def save(self, path: Path) -> None:
        graph = helper.make_graph(self._nodes, "model", self._inputs, self._outputs, self._constants)
        operators = [helper.make_opsetid("", 21), helper.make_opsetid(_RUNTIME_DOMAIN, 1)]
        path.write_bytes(helper.make_model(graph, opset_imports=operators, ir_version=10).SerializeToString())
