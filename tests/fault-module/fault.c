// SPDX-License-Identifier: GPL-2.0-only OR MIT
/*
 * Causes kernel faults on request. For throw-away QEMU guests only: it falsifies
 * the kernel log, stalls CPUs, crashes tasks, and cannot be unloaded.
 *
 * Write one command at a time to /proc/fault:
 *   log LEVEL TEXT    a line of the kernel's own facility
 *   storm COUNT TEXT  so many lines, each with its number appended
 *   nvidia COUNT      PCI functions with an H100's ids, at 0001:3b:01.0 and up
 *   amd COUNT         the same with an MI300X's ids, and ras/umc_err_count
 *   ras SLOT UE CE    sets those counters
 *   drop SLOT         that GPU's config space then reads all ones
 *   corrected DIMM COUNT, uncorrected DIMM COUNT
 *                     errors of DIMM_A0 or DIMM_A1, through the real EDAC core
 *   warn, oops        a WARN; a NULL pointer write, which kills the writer
 *   lockup SECONDS    holds the CPU with preemption off
 *   hold NAME, put    leaks a reference to that interface; gives it back
 *   nic               an interface, fault0, that has carrier until it is cut
 *   errors CRC FEC    sets its counters
 *   cut STATE SUBSTATE  it loses carrier, with this extended link state
 */
#include <linux/dmi.h>
#include <linux/edac.h>
#include <linux/etherdevice.h>
#include <linux/ethtool.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/pci.h>
#include <linux/platform_device.h>
#include <linux/proc_fs.h>
#include <linux/uaccess.h>
#include <linux/version.h>

/* Exported, but declared in drivers/edac/edac_mc.h, which header packages leave out. */
struct mem_ctl_info *edac_mc_alloc(unsigned int number, unsigned int layer_count,
				   struct edac_mc_layer *layers, unsigned int private_size);
int edac_mc_add_mc_with_groups(struct mem_ctl_info *mci, const struct attribute_group **groups);
void edac_mc_handle_error(enum hw_event_mc_err_type type, struct mem_ctl_info *mci, u16 count,
			  unsigned long page, unsigned long offset, unsigned long syndrome,
			  int top, int middle, int low, const char *message, const char *detail);

#define BUS 0x3b
#define SLOTS 32
#define DIMMS 2
#define CLASS_ACCELERATOR 0x1200

static struct gpu {
	u32 config[64];
	bool answers;
	unsigned int uncorrected, corrected;
} gpus[SLOTS];
static unsigned int last_slot;
static struct pci_bus *bus;
static struct mem_ctl_info *memory;
static struct net_device *held, *nic;
static unsigned int fec_errors, link_state, link_substate;

static int read_config(struct pci_bus *on, unsigned int devfn, int at, int size, u32 *value)
{
	struct gpu *gpu = &gpus[PCI_SLOT(devfn)];

	*value = 0;
	if (!gpu->answers || PCI_FUNC(devfn))
		memset(value, 0xff, size);
	else if (at + size <= sizeof(gpu->config))
		memcpy(value, (u8 *)gpu->config + at, size);
	return PCIBIOS_SUCCESSFUL;
}

/* With writes ignored, every BAR sizes to zero and needs no address space. */
static int write_config(struct pci_bus *on, unsigned int devfn, int at, int size, u32 value)
{
	return PCIBIOS_SUCCESSFUL;
}

static ssize_t umc_err_count_show(struct device *device, struct device_attribute *file, char *text)
{
	struct gpu *gpu = &gpus[PCI_SLOT(to_pci_dev(device)->devfn)];

	return sysfs_emit(text, "ue: %u\nce: %u\n", gpu->uncorrected, gpu->corrected);
}
static DEVICE_ATTR_RO(umc_err_count);
static struct attribute *ras_files[] = { &dev_attr_umc_err_count.attr, NULL };
static const struct attribute_group ras = { .name = "ras", .attrs = ras_files };

/* Drivers in name only, so that a GPU can be unbound and bound again. */
static int accept_gpu(struct pci_dev *device, const struct pci_device_id *id)
{
	return 0;
}
static const struct pci_device_id h100[] = { { PCI_VDEVICE(NVIDIA, 0x2330) }, {} };
static const struct pci_device_id mi300x[] = { { PCI_VDEVICE(ATI, 0x74a1) }, {} };
static struct pci_driver nvidia = { .name = "nvidia", .id_table = h100, .probe = accept_gpu };
static struct pci_driver amdgpu = { .name = "amdgpu", .id_table = mi300x, .probe = accept_gpu };

static int add_bus(void)
{
	static struct pci_ops ops = { .read = read_config, .write = write_config };
	static struct pci_sysdata root = { .domain = 1, .node = NUMA_NO_NODE };
	static struct resource numbers = { .start = BUS, .end = BUS, .flags = IORESOURCE_BUS };
	LIST_HEAD(resources);

	pci_add_resource(&resources, &numbers);
	bus = pci_scan_root_bus(NULL, BUS, &ops, &root, &resources);
	return bus ? 0 : -ENODEV;
}

static int add_gpu(const struct pci_device_id *model, u16 class)
{
	struct pci_dev *device;
	struct gpu *gpu;

	if (last_slot == SLOTS - 1 || (!bus && add_bus()))
		return -ENOSPC;
	gpu = &gpus[++last_slot];
	gpu->config[PCI_VENDOR_ID / 4] = model->device << 16 | model->vendor;
	gpu->config[PCI_CLASS_REVISION / 4] = (u32)class << 16;
	gpu->answers = true;
	device = pci_scan_single_device(bus, PCI_DEVFN(last_slot, 0));
	if (!device)
		return -ENODEV;
	pci_bus_add_device(device);
	return model == mi300x ? sysfs_create_group(&device->dev.kobj, &ras) : 0;
}

static int add_gpus(unsigned int count, const struct pci_device_id *model, u16 class)
{
	int error = 0;

	pci_lock_rescan_remove();
	while (count-- && !error)
		error = add_gpu(model, class);
	pci_unlock_rescan_remove();
	return error;
}

static int add_memory_controller(void)
{
	struct edac_mc_layer layer = { .type = EDAC_MC_LAYER_SLOT, .size = DIMMS, .is_virt_csrow = true };
	struct platform_device *parent = platform_device_register_simple("fault_edac", 0, NULL, 0);
	struct dimm_info *dimm;

	if (IS_ERR(parent))
		return PTR_ERR(parent);
	memory = edac_mc_alloc(0, 1, &layer, 0);
	if (!memory)
		return -ENOMEM;
	memory->pdev = &parent->dev;
	memory->mod_name = memory->ctl_name = memory->dev_name = "fault_edac";
	mci_for_each_dimm(memory, dimm) {
		dimm->nr_pages = SZ_1G >> PAGE_SHIFT;
		dimm->grain = 64;
		dimm->mtype = MEM_DDR4;
		dimm->edac_mode = EDAC_SECDED;
		snprintf(dimm->label, sizeof(dimm->label), "DIMM_A%u", dimm->idx);
	}
	return edac_mc_add_mc_with_groups(memory, NULL) ? -ENODEV : 0;
}

static void report_memory(enum hw_event_mc_err_type type, unsigned int dimm, unsigned int count)
{
	static unsigned long page = 0x1000;

	while (count--)
		edac_mc_handle_error(type, memory, 1, page++, 0, 0, dimm, -1, -1, "memory read error", "");
}

static netdev_tx_t drop_frame(struct sk_buff *frame, struct net_device *from)
{
	dev_kfree_skb(frame);
	return NETDEV_TX_OK;
}

static int get_reason(struct net_device *of, struct ethtool_link_ext_state_info *reason)
{
	reason->link_ext_state = link_state;
	reason->__link_ext_substate = link_substate;
	return netif_carrier_ok(of) ? -ENODATA : 0;
}

static int get_fec(struct net_device *of, struct ethtool_fecparam *fec)
{
	fec->fec = fec->active_fec = ETHTOOL_FEC_RS;
	return 0;
}

#if LINUX_VERSION_CODE >= KERNEL_VERSION(5, 13, 0) && LINUX_VERSION_CODE < KERNEL_VERSION(6, 18, 0)
#define HAS_FEC_STATS
static void get_fec_stats(struct net_device *of, struct ethtool_fec_stats *stats)
{
	stats->corrected_blocks.total = jiffies;
	stats->uncorrectable_blocks.lanes[0] = 0;
	stats->uncorrectable_blocks.lanes[1] = fec_errors;
}
#endif

static int add_nic(void)
{
	static const struct net_device_ops ops = { .ndo_start_xmit = drop_frame };
	static const struct ethtool_ops ethtool = {
		.get_link = ethtool_op_get_link,
		.get_link_ext_state = get_reason,
		.get_fecparam = get_fec,
#ifdef HAS_FEC_STATS
		.get_fec_stats = get_fec_stats,
#endif
	};

	nic = alloc_netdev(0, "fault%d", NET_NAME_ENUM, ether_setup);
	if (!nic)
		return -ENOMEM;
	nic->netdev_ops = &ops;
	nic->ethtool_ops = &ethtool;
	eth_hw_addr_random(nic);
	return register_netdev(nic);
}

static void hog_cpu(unsigned int seconds)
{
	unsigned long end = jiffies + seconds * HZ;

	preempt_disable();
	while (time_before(jiffies, end))
		cpu_relax();
	preempt_enable();
}

static int obey(const char *line)
{
	unsigned int a, b, c;
	int text = 0;

	if (sscanf(line, "log %u %n", &a, &text) == 1 && text && a <= LOGLEVEL_DEBUG) {
		char format[] = KERN_EMERG "%s\n";

		format[1] += a;
		printk(format, line + text);
	} else if (sscanf(line, "storm %u %n", &a, &text) == 1 && text) {
		for (b = 0; b < a; b++) {
			pr_warn("%s%u\n", line + text, b);
			cond_resched();
		}
	} else if (sscanf(line, "nvidia %u", &a) == 1) {
		return add_gpus(a, h100, PCI_CLASS_DISPLAY_3D);
	} else if (sscanf(line, "amd %u", &a) == 1) {
		return add_gpus(a, mi300x, CLASS_ACCELERATOR);
	} else if (sscanf(line, "ras %u %u %u", &a, &b, &c) == 3 && a < SLOTS) {
		gpus[a].uncorrected = b;
		gpus[a].corrected = c;
	} else if (sscanf(line, "drop %u", &a) == 1 && a < SLOTS) {
		gpus[a].answers = false;
	} else if (!strcmp(line, "warn")) {
		WARN(1, "fault: a warning on request\n");
	} else if (!strcmp(line, "oops")) {
		int *volatile nowhere = NULL;

		WRITE_ONCE(*nowhere, 0);
	} else if (sscanf(line, "lockup %u", &a) == 1) {
		hog_cpu(a);
	} else if (sscanf(line, "corrected %u %u", &a, &b) == 2 && a < DIMMS) {
		report_memory(HW_EVENT_ERR_CORRECTED, a, b);
	} else if (sscanf(line, "uncorrected %u %u", &a, &b) == 2 && a < DIMMS) {
		report_memory(HW_EVENT_ERR_UNCORRECTED, a, b);
	} else if (!strncmp(line, "hold ", 5) && !held) {
		held = dev_get_by_name(&init_net, line + 5);
		return held ? 0 : -ENODEV;
	} else if (!strcmp(line, "put") && held) {
		dev_put(held);
		held = NULL;
	} else if (!strcmp(line, "nic") && !nic) {
		return add_nic();
	} else if (sscanf(line, "errors %u %u", &a, &b) == 2 && nic) {
		nic->stats.rx_crc_errors = a;
		fec_errors = b;
	} else if (sscanf(line, "cut %u %u", &link_state, &link_substate) == 2 && nic) {
		netif_carrier_off(nic);
	} else {
		return -EINVAL;
	}
	return 0;
}

static ssize_t write_command(struct file *file, const char __user *from, size_t size, loff_t *at)
{
	char line[900] = "";

	if (size >= sizeof(line))
		return -E2BIG;
	if (copy_from_user(line, from, size))
		return -EFAULT;
	return obey(strim(line)) ?: size;
}

static int __init fault_init(void)
{
	static const struct proc_ops ops = { .proc_write = write_command };

	if (!dmi_match(DMI_SYS_VENDOR, "QEMU"))
		return -ENODEV;
	/* Nothing here can be undone, so a partial failure must not free the module. */
	if (add_memory_controller() || pci_register_driver(&nvidia) ||
	    pci_register_driver(&amdgpu) || !proc_create("fault", 0200, NULL, &ops))
		pr_err("fault: could not start\n");
	return 0;
}
module_init(fault_init);

MODULE_DESCRIPTION("Causes kernel faults on request, for throw-away guests only");
MODULE_LICENSE("Dual MIT/GPL");
