"""Latency, throughput and memory, beside eager autograd, the stock model and the floor."""
