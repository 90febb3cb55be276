"""What every pipeline needs of OpenVINO, whatever its model: devices, properties, caches and memory.

Start with `loading.py`. It and `properties.py` import OpenVINO, so only the worker process may use them.
"""
