"""Engines that are unpatched HTTP servers: SGLang and vLLM."""
