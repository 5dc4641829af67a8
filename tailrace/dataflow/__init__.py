"""The bus, the coordinator and the weight transports."""
