variable "name" {
  description = "Start of every resource's name."
  type        = string
}

variable "iam_name" {
  description = "Start of every role's and policy's name."
  type        = string
}

variable "vpc_id" {
  description = "The VPC of the subnets."
  type        = string
}

variable "subnet_ids" {
  description = "Private subnets, one in each zone."
  type        = list(string)

  validation {
    condition     = length(var.subnet_ids) >= 2
    error_message = "The metadata service's database needs private subnets in two zones. Add one to subnet_ids, or remove metadata_service."
  }
}

variable "client_cidr_blocks" {
  description = "Who may call the service, which asks for no credentials."
  type        = list(string)

  validation {
    condition     = alltrue([for block in var.client_cidr_blocks : can(cidrnetmask(block))])
    error_message = "List IPv4 ranges, such as 10.8.0.0/16, in client_cidr_blocks."
  }
}

variable "image" {
  description = "A release of Netflix/metaflow-service, 2.5.1 or later: earlier ones allow SQL injection."
  type        = string
  default     = "netflixoss/metaflow_metadata_service:v2.5.1"
  nullable    = false
}

variable "db_instance_class" {
  description = "Size of the database."
  type        = string
  default     = "db.t4g.micro"
  nullable    = false
}

variable "force_destroy" {
  description = "Let destroy delete the database without a last snapshot."
  type        = bool
  default     = false
}

variable "log_retention_days" {
  description = "How long the service's logs are kept. Null keeps them for ever."
  type        = number
  default     = 30
}

variable "tags" {
  description = "Tags for every resource."
  type        = map(string)
  default     = {}
}
