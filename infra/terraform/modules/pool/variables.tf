variable "name" {
  description = "Name of the pool's queue, and start of its other names."
  type        = string
}

variable "instance_type" {
  description = "The pool's one instance type."
  type        = string

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]*\\.[a-z0-9-]+$", var.instance_type))
    error_message = "Set instance_type of ${var.name} to a family and a size, such as p4d.24xlarge."
  }
}

variable "max_nodes" {
  description = "The most instances that the pool runs at once."
  type        = number

  validation {
    condition     = var.max_nodes >= 1 && var.max_nodes == floor(var.max_nodes)
    error_message = "Set max_nodes of ${var.name} to a whole number of 1 or more. An idle pool already runs no instances; to be rid of it, remove it."
  }
}

# tflint-ignore: terraform_unused_declarations
variable "spot" {
  description = "Always false. Declared so that a request for Spot is refused instead of ignored."
  type        = bool
  default     = false
  nullable    = false

  validation {
    condition     = !var.spot
    error_message = "AWS Batch does not run multi-node jobs on Spot. Remove spot from ${var.name}; capacity_reservation is the other way to buy capacity."
  }
}

variable "availability_zone" {
  description = "The pool's zone. By default, the first that has a subnet and offers the type."
  type        = string
  default     = null
}

variable "disk_gib" {
  description = "Size of each node's encrypted root disk, which holds images, and /scratch on a type without NVMe disks."
  type        = number
  default     = 200
  nullable    = false

  validation {
    condition     = var.disk_gib >= 30 && var.disk_gib <= 16384
    error_message = "Set disk_gib of ${var.name} between 30, the size of the machine image, and 16384."
  }
}

variable "efa" {
  description = "Attach every EFA interface that the type has, if any."
  type        = bool
  default     = true
  nullable    = false
}

variable "image_id" {
  description = "An ECS-optimized AMI to use in place of Batch's."
  type        = string
  default     = null

  validation {
    condition     = var.image_id == null || can(regex("^ami-[0-9a-f]+$", var.image_id))
    error_message = "Set image_id of ${var.name} to an AMI id (ami-...). The container image belongs on @batch."
  }
}

variable "pull_at_boot" {
  description = "Container images, named with their registry, that each instance starts to pull as it boots."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "capacity_timeout_seconds" {
  description = "How long the first job in the queue may wait for capacity."
  type        = number
  default     = 14400
  nullable    = false

  validation {
    condition     = var.capacity_timeout_seconds >= 600 && var.capacity_timeout_seconds <= 86400
    error_message = "Set capacity_timeout_seconds of ${var.name} between 600 and 86400, the limits of AWS Batch."
  }
}

variable "capacity_reservation" {
  description = "A reservation or Capacity Block to launch into, and the placement group it was made in, if any."
  type = object({
    id              = string
    capacity_block  = optional(bool, false)
    placement_group = optional(string)
  })
  default = null

  validation {
    condition     = var.capacity_reservation == null || can(regex("^cr-[0-9a-f]+$", var.capacity_reservation.id))
    error_message = "Set capacity_reservation.id of ${var.name} to a reservation id (cr-...)."
  }

  validation {
    condition     = var.capacity_reservation == null || var.availability_zone != null
    error_message = "Set availability_zone of ${var.name} to the zone of its capacity reservation."
  }

  validation {
    condition     = !try(var.capacity_reservation.capacity_block && var.capacity_reservation.placement_group != null, false)
    error_message = "Remove capacity_reservation.placement_group from ${var.name}: EC2 places a Capacity Block itself."
  }
}

variable "hardware" {
  description = "What one instance has, for a type that EC2 no longer describes, such as p3.16xlarge."
  type = object({
    vcpus          = number
    gpus           = number
    memory_mib     = number
    efa_interfaces = optional(number, 0)
  })
  default = null

  validation {
    condition = var.hardware == null ? true : (
      min(var.hardware.vcpus, var.hardware.memory_mib) >= 1 && min(var.hardware.gpus, var.hardware.efa_interfaces) >= 0
    )
    error_message = "In hardware of ${var.name}, set vcpus and memory_mib to 1 or more, and gpus and efa_interfaces to 0 or more."
  }
}

variable "subnets" {
  description = "Private subnets to choose from, by the name of their zone."
  type        = map(object({ id = string, cidr_block = string }))
}

variable "security_group_ids" {
  description = "Groups of the nodes. One must allow all traffic from and to itself."
  type        = list(string)
}

variable "instance_profile_arn" {
  description = "Profile that lets an instance join ECS."
  type        = string
}

variable "create_after" {
  description = "ARNs of what must exist before the compute environment is created."
  type        = list(string)
  default     = []
}

variable "update_while_busy" {
  description = "Replace the instances although some run, which gives their jobs six hours to end."
  type        = bool
  default     = false
}

variable "tags" {
  description = "Tags for every resource."
  type        = map(string)
  default     = {}
}
