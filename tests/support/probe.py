"""A worker extension that looks inside the loaded model."""

from engine.backend.vllm.cpu.worker import Extension


class Probe(Extension):
    def bytes_per_weight(self):
        layers = [layer for name, layer in self.get_model().named_modules() if name.endswith("_proj")]
        tensors = [tensor for layer in layers for tensor in (*layer.state_dict().values(), *layer.packed.tensors)]
        stored = sum(tensor.nbytes for tensor in tensors)
        return stored / sum(layer.input_size * layer.output_size for layer in layers)
