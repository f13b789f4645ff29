from pathlib import Path

from setuptools import find_namespace_packages, setup

setup(
    name="metaflow-multinode",
    version="0.1.0",
    description="Turn a Metaflow foreach into a gang that trains on many machines",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_namespace_packages(
        include=["metaflow_extensions", "metaflow_extensions.*", "metaflow_multinode_sandbox*"]
    ),
    package_data={"metaflow_extensions.multinode": ["py.typed"], "metaflow_multinode_sandbox": ["py.typed"]},
    install_requires=["metaflow>=2.19.0,<2.20", "boto3"],
    extras_require={
        # An extra, so that installing this package never replaces a CUDA build.
        "torch": ["torch>=2.6"],
        # Only where `run` is typed. Pods need no client.
        "kubernetes": ["kubernetes"],
        "lightning": ["lightning"],
        "huggingface": ["transformers", "accelerate", "peft"],
        "deepspeed": ["deepspeed"],
        # The address of its CPU collectives is set through private names.
        "jax": ["jax>=0.10"],
        "tensorflow": ["tensorflow"],
        # Nodes are started through Ray's own Node class, which is private.
        "ray": ["ray[tune]>=2.61,<3"],
        "dask": ["dask", "distributed"],
        # The sandbox repairs moto's internals, which change between releases.
        "sandbox": ["moto[server]==5.2.7"],
    },
)
