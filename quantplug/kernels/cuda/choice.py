from quantplug.kernels.cuda.tiles import *
BATCH_BOUNDS = (1, 8, 16, 32, 64, 128, 256)

def choose_tile(encoding, row_tiles, steps, tokens, gpu):
    if tokens <= 16 or (not gpu.uses_hopper and tokens <= 64):
        return MmaTile(min(tokens, 32), min(2, row_tiles), 4, 2, 1)
    if not gpu.uses_hopper:
        return None
    return WgmmaTile(min(tokens, 128), 2, 2 if tokens == 64 else 1, {32: 4, 64: 3, 128: 2}.get(tokens, 1), 3, 1, tokens == 32)
