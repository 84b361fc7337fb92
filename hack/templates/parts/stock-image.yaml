# Ubuntu's own cloud image, which Proxmox downloads.

#define source
image:
  url: "${IMAGE_URL:=https://cloud-images.ubuntu.com/releases/noble/release/ubuntu-24.04-server-cloudimg-amd64.img}"
  checksum: ${IMAGE_CHECKSUM?}
  storage: ${PROXMOX_FILE_STORAGE?}
