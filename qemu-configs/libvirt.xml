<!-- A domain with shared RAM and the Margay device. Put in your own name and system disk.
     For a domain that exists, see `margay attach libvirt` in docs/guests.md. -->
<domain type='kvm'>
  <name>guest</name>
  <memory unit='GiB'>2</memory>
  <vcpu>2</vcpu>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <cpu mode='maximum'/>
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='raw'/>
      <source file='/var/lib/libvirt/images/guest.img'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <serial type='pty'/>
    <disk type='vhostuser' device='disk' model='virtio-non-transitional' snapshot='no'>
      <driver name='qemu' type='raw' queues='3' queue_size='256'/>
      <source type='unix' path='/run/margay/guest.sock'>
        <reconnect enabled='yes' timeout='1'/>
      </source>
      <target dev='vdz' bus='virtio'/>
      <alias name='ua-margay'/>
    </disk>
  </devices>
</domain>
