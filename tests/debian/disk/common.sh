# shellcheck shell=sh
# What the stages share. Each runs as root, and ends at the first command that fails.
set -eu
export DEBIAN_FRONTEND=noninteractive

step() {
	echo "== $* (at $(cut -d . -f 1 /proc/uptime) s)"
}

fail() {
	echo "$1"
	exit 1
}

# usage: prints TEXT COMMAND...
prints() {
	text=$1
	shift
	said=$("$@" 2>&1) || fail "$* failed: $said"
	case $said in
	*"$text"*) ;;
	*) fail "$* did not print '$text': $said" ;;
	esac
}

# usage: refuses TEXT COMMAND...
refuses() {
	text=$1
	shift
	prints "$text" sh -c '! "$@"' sh "$@"
}

# All that installing could change. The paths left out are dpkg's, apt's, systemd's, podman's,
# libvirt's and DKMS's own records, and the account tools' backups.
state() {
	find / -xdev -regextype posix-extended \( -regex '/(home|root|tmp|var/(cache|log|tmp))' \
		-o -regex '/var/lib/(apt|cni|containers|dpkg|libvirt|systemd|dkms/mok\..*)' \
		-o -regex '/etc/(cni|libvirt|apparmor.d/libvirt|[a-z]*-|\.pwd\.lock)' \) -prune -o -print |
		LC_ALL=C sort
	find /run /etc/systemd /var/lib/dpkg /var/lib/systemd /sys/module /dev -name '*margay*'
	cat /etc/passwd /etc/group
	ldconfig -p
	grep -rl margay /lib/modules/*/modules.alias /lib/modules/*/modules.dep || true
	pidof margay || true
}

remember_state() {
	state >/var/tmp/state
}

expect_same_state() {
	state | diff /var/tmp/state - || fail "that was left behind"
}

# usage: tarball_install ROLE...
tarball_install() {
	if [ ! -d /tmp/tarball ]; then
		mkdir /tmp/tarball
		tar -C /tmp/tarball --strip-components=1 -xf /mnt/margay-*.tar.gz
	fi
	/tmp/tarball/install "$@"
}

# A container's root with NVIDIA's vectorAdd, its system libraries, and a libcuda that cannot be
# loaded, where NVIDIA's images keep theirs.
make_container_root() {
	mkdir -p /tmp/root/usr/local/cuda/compat
	cp /mnt/vectorAdd /tmp/root
	cp --parents -L /lib64/ld-linux-x86-64.so.2 /tmp/root
	for name in libc.so.6 libdl.so.2 libgcc_s.so.1 libm.so.6 libpthread.so.0 librt.so.1 \
		libstdc++.so.6 ld-linux-x86-64.so.2; do
		cp --parents -L "/lib/x86_64-linux-gnu/$name" /tmp/root
	done
	echo "not a library" >/tmp/root/usr/local/cuda/compat/libcuda.so.1
}

# usage: containers_work DEVICE
containers_work() {
	[ -d /tmp/root ] || make_container_root
	set -- "--device=$1"
	run="podman run --rm --network=none --user=1234 --env=LD_LIBRARY_PATH=/usr/local/cuda/compat"
	# shellcheck disable=SC2086 # several words
	{
		prints "Test PASSED" $run "$1" --rootfs /tmp/root /vectorAdd
		prints "GPU 0: " $run "$1" --rootfs /tmp/root /usr/bin/nvidia-smi -L
	}
}
