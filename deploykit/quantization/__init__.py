"""The parts of quantization that know no backend."""
