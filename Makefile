PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(abspath python)

.PHONY: build

build:
	cmake -S . -B build/extension -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING \
	  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(abspath python/convtune) \
	  -DPython_EXECUTABLE=$$(command -v python) -Dpybind11_DIR=$$(python -m pybind11 --cmakedir)
	cmake --build build/extension
