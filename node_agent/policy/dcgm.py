"""The names in dcgm-exporter's output."""

DOUBLE_BIT = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"
SINGLE_BIT = "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL"
LICENCE = "DCGM_FI_DEV_VGPU_LICENSE_STATUS"
# The exporter renamed these in 2026, and a site's own counters file may keep the old names.
REMAP_FAILURE = ("DCGM_FI_DEV_ROW_REMAP_FAILED", "DCGM_FI_DEV_ROW_REMAP_FAILURE")
TEMPERATURE = ("DCGM_FI_DEV_GPU_TEMP_CELSIUS", "DCGM_FI_DEV_GPU_TEMP")
MEMORY_USE_RATIO, MEMORY_USE_PERCENT = "DCGM_FI_DEV_MEMORY_UTIL_RATIO", "DCGM_FI_DEV_MEM_COPY_UTIL"

VGPU_MODEL = r".*-[0-9]+(A|B|B4|C|CME|Q)"
"""The pattern of a vGPU's `modelName`, which ends in its size and series: GRID A100-10C."""

BLANK = 0x7FFFFFF0
"""From here up, a value means "no data", "not supported" or "not permitted"."""
