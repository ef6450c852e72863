"""The course's own engine. It imports nothing from the rest of `helpers`.

Read it in this order: config, model, cache, weights, sampling, generate.
"""
