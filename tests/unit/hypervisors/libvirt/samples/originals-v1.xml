<!-- Format version 1, as it lies in definitions on real hosts. Never regenerate it. -->
<domain type='kvm'>
  <name>it</name>
  <metadata>
    <iopolicy:originals xmlns:iopolicy="urn:vm-iopolicy:originals" version="1">
      <iopolicy:slot name="disk/vda/cache">{"original": "writeback", "written": "none"}</iopolicy:slot>
      <iopolicy:slot name="disk/vda/discard">{"original": null, "written": "unmap"}</iopolicy:slot>
      <iopolicy:slot name="disk/vda/io">{"original": "threads", "written": "native"}</iopolicy:slot>
      <iopolicy:slot name="disk/vda/iothread">{"original": "7", "written": "1"}</iopolicy:slot>
      <iopolicy:slot name="disk/vda/iotune">{"original": {"read_bytes_sec": "9"}, "written": {"total_iops_sec": "500"}}</iopolicy:slot>
      <iopolicy:slot name="hugepages">{"original": {"": "2048"}, "written": {"": "1048576"}}</iopolicy:slot>
      <iopolicy:slot name="iothread/1/pin">{"original": null, "written": "2-3"}</iopolicy:slot>
      <iopolicy:slot name="iothread/7/declaration">{"original": {"id": "7", "thread_pool_max": "8"}, "written": null}</iopolicy:slot>
      <iopolicy:slot name="iothreads">{"original": "2", "written": "1"}</iopolicy:slot>
      <iopolicy:slot name="memory-source">{"original": null, "written": "memfd"}</iopolicy:slot>
      <iopolicy:slot name="nic/0,52:54:00:00:00:01/inbound">{"original": {"average": "10", "peak": "20"}, "written": {"average": "125000"}}</iopolicy:slot>
      <iopolicy:slot name="nic/0,52:54:00:00:00:01/outbound">{"original": null, "written": {"average": "12500"}}</iopolicy:slot>
      <iopolicy:slot name="partition">{"original": "/machine", "written": "/machine/acme"}</iopolicy:slot>
      <iopolicy:slot name="scsi/0/iothread">{"original": null, "written": "1"}</iopolicy:slot>
    </iopolicy:originals>
  </metadata>
  <memory unit='KiB'>2097152</memory>
  <memoryBacking>
    <hugepages>
      <page size='1048576' unit='KiB'/>
    </hugepages>
    <source type='memfd'/>
  </memoryBacking>
  <iothreads>1</iothreads>
  <cputune>
    <iothreadpin iothread='1' cpuset='2-3'/>
  </cputune>
  <resource>
    <partition>/machine/acme</partition>
  </resource>
  <os>
    <type>hvm</type>
  </os>
  <devices>
    <disk type='block' device='disk'>
      <driver name='qemu' cache='none' io='native' discard='unmap' iothread='1'/>
      <source dev='/dev/no-such/lv'/>
      <target dev='vda' bus='virtio'/>
      <iotune>
        <total_iops_sec>500</total_iops_sec>
      </iotune>
    </disk>
    <controller type='scsi' index='0' model='virtio-scsi'>
      <driver iothread='1'/>
    </controller>
    <interface type='bridge'>
      <mac address='52:54:00:00:00:01'/>
      <source bridge='br0'/>
      <bandwidth>
        <inbound average='125000'/>
        <outbound average='12500'/>
      </bandwidth>
    </interface>
  </devices>
</domain>
