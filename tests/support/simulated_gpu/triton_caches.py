"""Caches for the types and shapes that Triton's interpreter would work out again for every operation of a kernel."""

from wrapt import register_post_import_hook


def _cache_block_types(core):
    build, known = core.block_type.__init__, {}

    def build_once(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in known:
            build(self, element_ty, shape)
            known[key] = vars(self)
        vars(self).update(known[key], element_ty=element_ty)

    core.block_type.__init__ = build_once


def _cache_tensor_shapes(core):
    build, known = core.tensor.__init__, {}

    def build_once(self, handle, type):
        if type.name not in known:  # a block's name includes its shape
            build(self, handle, type)
            known[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = known[type.name]

    core.tensor.__init__ = build_once


def _cache_lookups(interpreter):
    core, look_up, known = interpreter.tl.core, interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_dtype
    _cache_block_types(core)
    _cache_tensor_shapes(core)


def install():
    register_post_import_hook(_cache_lookups, "triton.runtime.interpreter")
