/*
 * The lab's libnvidia-ml, on which NVIDIA's own nvidia-smi runs. It shows one card, and knows
 * nothing itself: nvml.py answers each question, over the socket whose number is in $NVML_SOCKET.
 * nvidia-smi takes any function that is missing here to be unsupported.
 */
#include <nvml.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A handle holds numbers, which are one-based so that it is never null. */
#define CARD ((nvmlDevice_t)1)
#define INSTANCE(id) ((nvmlGpuInstance_t)(uintptr_t)(id))
#define COMPUTE(instance, index) ((nvmlComputeInstance_t)(((uintptr_t)(instance) << 8) | (index)))
#define ID(instance) ((unsigned int)(uintptr_t)(instance))
#define OWNER(compute) ((unsigned int)((uintptr_t)(compute) >> 8))
#define INDEX(compute) ((unsigned int)((uintptr_t)(compute) & 0xff))

/* The last answer, as nvml.py packs it. */
static struct {
	unsigned int status, count, numbers[16];
	char text[64];
} answer;

__attribute__((format(printf, 1, 2))) static nvmlReturn_t ask(const char *format, ...)
{
	int channel = atoi(getenv("NVML_SOCKET"));
	char question[128];
	va_list arguments;

	va_start(arguments, format);
	int length = vsnprintf(question, sizeof(question), format, arguments);
	va_end(arguments);
	if (write(channel, question, length) != length)
		abort();
	if (read(channel, &answer, sizeof(answer)) != sizeof(answer))
		abort();
	return answer.status;
}

static nvmlReturn_t give_number(nvmlReturn_t status, unsigned int *number)
{
	*number = answer.numbers[0];
	return status;
}

nvmlReturn_t nvmlInitWithFlags(unsigned int flags) { return NVML_SUCCESS; }
nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t status)
{
	ask("describe %u", status);
	return strdup(answer.text);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count)
{
	*count = 1;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *card)
{
	*card = CARD;
	return index ? NVML_ERROR_INVALID_ARGUMENT : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t card, unsigned int *index)
{
	*index = 0;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t card, nvmlPciInfo_t *info)
{
	nvmlReturn_t status = ask("address");

	*info = (nvmlPciInfo_t){
		.domain = answer.numbers[0], .bus = answer.numbers[1], .device = answer.numbers[2],
	};
	sprintf(info->busId, NVML_DEVICE_PCI_BUS_ID_FMT, NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(info));
	return status;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t card, unsigned int *current, unsigned int *pending)
{
	nvmlReturn_t status = ask("mode");

	*current = answer.numbers[0];
	*pending = answer.numbers[1];
	return status;
}

nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t card, unsigned int mode, nvmlReturn_t *activation)
{
	return give_number(ask("set_mode %u", mode), activation);
}

/* The later versions of both structures differ only in where these fields lie. */
#define FILL_PROFILE(info) do { \
	unsigned int version = (info)->version; \
	memset(info, 0, sizeof(*(info))); \
	(info)->version = version; \
	(info)->id = answer.numbers[0]; \
	(info)->sliceCount = answer.numbers[1]; \
	(info)->instanceCount = answer.numbers[2]; \
	strcpy((info)->name, answer.text); \
} while (0)

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t card, unsigned int kind,
						  nvmlGpuInstanceProfileInfo_v2_t *info)
{
	nvmlReturn_t status = ask("profile %u", kind);

	if (info->version == nvmlGpuInstanceProfileInfo_v3)
		FILL_PROFILE((nvmlGpuInstanceProfileInfo_v3_t *)info);
	else
		FILL_PROFILE(info);
	return status;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceRemainingCapacity(nvmlDevice_t card, unsigned int profile,
						       unsigned int *count)
{
	return give_number(ask("room %u", profile), count);
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t card, unsigned int profile,
							   nvmlGpuInstancePlacement_t *places,
							   unsigned int *count)
{
	nvmlReturn_t status = ask("places %u", profile);

	*count = answer.count / 2;
	if (places)
		memcpy(places, answer.numbers, *count * sizeof(*places));
	return status;
}

static nvmlReturn_t give_instance(nvmlReturn_t status, nvmlGpuInstance_t *instance)
{
	*instance = INSTANCE(answer.numbers[0]);
	return status;
}

nvmlReturn_t nvmlDeviceCreateGpuInstance(nvmlDevice_t card, unsigned int profile,
					 nvmlGpuInstance_t *instance)
{
	return give_instance(ask("create %u", profile), instance);
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t card, unsigned int profile,
						      const nvmlGpuInstancePlacement_t *place,
						      nvmlGpuInstance_t *instance)
{
	return give_instance(ask("create %u %u", profile, place->start), instance);
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t instance)
{
	return ask("destroy %u", ID(instance));
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t card, unsigned int profile,
				       nvmlGpuInstance_t *instances, unsigned int *count)
{
	nvmlReturn_t status = ask("instances %u", profile);

	for (*count = 0; *count < answer.count; ++*count)
		instances[*count] = INSTANCE(answer.numbers[*count]);
	return status;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t instance, nvmlGpuInstanceInfo_t *info)
{
	nvmlReturn_t status = ask("instance %u", ID(instance));

	*info = (nvmlGpuInstanceInfo_t){
		.device = CARD, .id = ID(instance), .profileId = answer.numbers[0],
		.placement = { .start = answer.numbers[1], .size = answer.numbers[2] },
	};
	return status;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfoV(nvmlGpuInstance_t instance,
							   unsigned int kind, unsigned int engine,
							   nvmlComputeInstanceProfileInfo_v2_t *info)
{
	nvmlReturn_t status = ask("compute_profile %u %u", ID(instance), kind);

	FILL_PROFILE(info);
	return status;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceRemainingCapacity(nvmlGpuInstance_t instance,
								unsigned int profile,
								unsigned int *count)
{
	return give_number(ask("compute_room %u %u", ID(instance), profile), count);
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t instance, unsigned int profile,
						  nvmlComputeInstance_t *compute)
{
	nvmlReturn_t status = ask("create_compute %u %u", ID(instance), profile);

	*compute = COMPUTE(instance, answer.numbers[0]);
	return status;
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t compute)
{
	return ask("destroy_compute %u %u", OWNER(compute), INDEX(compute));
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t instance, unsigned int profile,
						nvmlComputeInstance_t *found, unsigned int *count)
{
	nvmlReturn_t status = ask("computes %u %u", ID(instance), profile);

	for (*count = 0; *count < answer.count; ++*count)
		found[*count] = COMPUTE(instance, answer.numbers[*count]);
	return status;
}

nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t compute,
					   nvmlComputeInstanceInfo_t *info)
{
	nvmlReturn_t status = ask("compute %u %u", OWNER(compute), INDEX(compute));

	*info = (nvmlComputeInstanceInfo_t){
		.device = CARD, .gpuInstance = INSTANCE(OWNER(compute)), .id = INDEX(compute),
		.profileId = answer.numbers[0],
		.placement = { .start = answer.numbers[1], .size = answer.numbers[2] },
	};
	return status;
}

/*
 * nvidia-smi also calls undocumented functions, through a table that begins with its own size.
 * It gets its cards through one of them.
 */
#define TABLE_SLOTS 512
#define SLOT_OF_CARD_BY_INDEX 81

static nvmlReturn_t unsupported(void) { return NVML_ERROR_NOT_SUPPORTED; }

nvmlReturn_t nvmlInternalGetExportTable(const void **found, const void *table_id)
{
	static void *table[TABLE_SLOTS] = {
		[0] = (void *)sizeof(table),
		[1 ... TABLE_SLOTS - 1] = unsupported,
		[SLOT_OF_CARD_BY_INDEX] = nvmlDeviceGetHandleByIndex_v2,
	};

	*found = table;
	return NVML_SUCCESS;
}
