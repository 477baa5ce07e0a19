"""What vLLM, SGLang and TensorRT-LLM make of a head."""
