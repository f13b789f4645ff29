locals {
  # A name without a registry may get one from the Metaflow profile, so it cannot be pulled from here.
  # The pattern also admits nothing that a shell would read.
  boot_images = [for image in var.pull_at_boot : image if can(regex("^[\\w-]+\\.[\\w.:-]+/[\\w./:@-]+$", image))]

  boot_scripts = concat(
    [for image in local.boot_images : templatefile("${path.module}/boot/pull-image.sh.tftpl", { image = image })],
    [for script in ["mount-scratch.sh", "configure-ecs.sh"] : file("${path.module}/boot/${script}")],
  )

  # Batch adds a part of its own, and so takes only MIME. One part's failure does not stop the next.
  user_data = join("\n", flatten([
    ["MIME-Version: 1.0", "Content-Type: multipart/mixed; boundary=\"==PART==\"", ""],
    [for script in local.boot_scripts : ["--==PART==", "Content-Type: text/x-shellscript; charset=\"us-ascii\"", "", script]],
    ["--==PART==--", ""],
  ]))
}
