BIN := .venv/bin

# mypy cannot follow an editable install, so it is shown the checkout under the package's name.
typecheck:
	@mkdir -p build/typing/slotwise
	@for folder in kernels kvcache rdma serving; do ln -sfn ../../../$$folder build/typing/slotwise/$$folder; done
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		-p slotwise.kernels -p slotwise.kvcache -p slotwise.rdma -p slotwise.serving
