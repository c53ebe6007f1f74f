#!/usr/bin/env bash
# Builds the guest's kernel, initrd and disk, and a QEMU to run it, in the folder $1. It needs root.
# Debian 13 is the userland of Garden Linux. Like that, the guest has no pip and no compiler.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
mkdir -p "$1" && cd "$1"
owner=$(stat -c %u:%g ..)
root=$PWD/root
trap 'rm -rf --one-file-system "$root" debs' EXIT

packages=(
  systemd systemd-sysv udev dbus kmod procps iproute2 pciutils curl mdevctl qemu-guest-agent
  libvirt-daemon libvirt-daemon-driver-qemu libvirt-daemon-driver-nodedev libvirt-clients
  qemu-system-x86 busybox-static make linux-headers-amd64
  # For nova-compute, which copies disks by ssh.
  libvirt-daemon-driver-secret qemu-utils sudo openssh-server
  # For the agent's pod.
  containerd containernetworking-plugins
)
fetch='mkdir -p "$1/../debs" && cd "$1/../debs" &&
  APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download "linux-image-$(ls "$1/usr/lib/modules")" \
    nvidia-smi libnvidia-ml-dev'
mmdebstrap --variant=apt --components=main,non-free --skip=chroot/mount \
  --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt=force-unsafe-io --aptopt='APT::Sandbox::User "root"' \
  --include="${packages[*]}" \
  --customize-hook="$fetch" \
  trixie "$root"

# For lab/nvidia/nvml.py. They are NVIDIA's, and stay outside the guest and the repository.
for archive in debs/*nvidia*.deb; do dpkg-deb --extract "$archive" debs/nvidia; done
install -Dt nvidia debs/nvidia/usr/{lib/nvidia/current/nvidia-smi,include/nvml.h}

# Unpacked, since installing it would build an initrd for real hardware.
release=$(ls "$root/usr/lib/modules")
dpkg-deb --extract debs/linux-image-*.deb debs
cp debs/boot/vmlinuz-* vmlinuz
modules=$root/usr/lib/modules/$release
cp -a "debs/usr/lib/modules/$release/." "$modules"
rm -r "$modules"/kernel/{sound,net/wireless} "$modules"/kernel/drivers/{gpu,media,video}
cp -r "$here/driver" "$root/tmp/"
chroot "$root" make -s -C "/usr/lib/modules/$release/build" M=/tmp/driver modules
cp "$root/tmp/driver/labgpu.ko" "$modules/kernel/"
chroot "$root" depmod "$release"

mkdir -p debs/initrd/{bin,dev,modules,new}
cp "$root/usr/bin/busybox" debs/initrd/bin/
chroot "$root" modprobe -S "$release" -a --show-depends virtio_pci virtio_blk crc32c_generic ext4 |
  awk '$1 == "insmod" && !seen[$2]++ { printf "%s %02d\n", $2, NR }' |
  while read -r module order; do xz -dc "$root$module" >"debs/initrd/modules/$order.ko"; done
cat >debs/initrd/init <<'END'
#!/bin/busybox sh
/bin/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /bin/busybox insmod "$module"; done
/bin/busybox mount -t ext4 /dev/vda /new
exec /bin/busybox switch_root /new /sbin/init
END
chmod +x debs/initrd/init
(cd debs/initrd && find . | bin/busybox cpio -o -H newc) >initrd

# The machine's own QEMU may be much older and slower, so the guest's also runs outside it.
libraries=usr/lib/x86_64-linux-gnu
mkdir -p qemu/{lib,firmware}
cp "$root/usr/bin/qemu-system-x86_64" "$root/$libraries"/qemu/hw-display-virtio-gpu{,-pci}.so qemu/
cp "$root"/usr/share/seabios/* "$root"/usr/share/qemu/*.bin qemu/firmware/
for library in $(chroot "$root" ldd /usr/bin/qemu-system-x86_64 | grep -o '[^/]*\.so[^ ]* (0x' | cut -d' ' -f1); do
  [[ $library == *vdso* ]] || cp -L "$root/$libraries/$library" qemu/lib/
done

rm -rf "$root"/{tmp/*,usr/src,usr/lib/gcc,usr/libexec/gcc} "$root"/usr/bin/*gcc*
echo rig >"$root/etc/hostname"
echo '127.0.0.1 localhost rig' >"$root/etc/hosts"
printf '%s\n' '[Match]' 'Driver=virtio_net' '[Network]' 'Address=10.0.2.15/24' >"$root/etc/systemd/network/lab.network"
printf '%s\n' 'security_driver = "none"' 'stdio_handler = "file"' >>"$root/etc/libvirt/qemu.conf"
chroot "$root" systemctl --quiet enable systemd-networkd
chroot "$root" systemctl --quiet disable ssh containerd
chroot "$root" systemctl --quiet mask systemd-networkd-wait-online libvirt-guests \
  {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer e2scrub_reap {serial-getty@ttyS0,getty-static}.service
rm -f disk.img
mke2fs -q -t ext4 -d "$root" disk.img 10G
chown -R "$owner" vmlinuz initrd disk.img qemu nvidia
chown "$owner" .
