from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("vllm") and find_spec("httpx") else ["*.py"]  # the GPU check may lack them
