data "aws_secretsmanager_random_password" "database" {
  exclude_punctuation = true
}

# Not a password that RDS manages: RDS rotates those, and the service reads its own only as it starts.
resource "aws_ssm_parameter" "password" {
  name  = "/metaflow-multinode/${var.name}/database-password"
  type  = "SecureString"
  value = sensitive(data.aws_secretsmanager_random_password.database.random_password)
  tags  = var.tags

  lifecycle {
    # Every plan draws a new one.
    ignore_changes = [value]
  }
}

resource "aws_db_subnet_group" "this" {
  name       = var.name
  subnet_ids = var.subnet_ids
  tags       = var.tags
}

resource "aws_security_group" "database" {
  name_prefix = "${var.name}-database-"
  description = "Database of the Metaflow metadata service"
  vpc_id      = var.vpc_id
  tags        = var.tags
}

resource "aws_vpc_security_group_ingress_rule" "database" {
  security_group_id            = aws_security_group.database.id
  referenced_security_group_id = aws_security_group.service.id
  ip_protocol                  = "tcp"
  from_port                    = 5432
  to_port                      = 5432
  tags                         = var.tags
}

locals {
  # RDS refuses two hyphens in a row.
  database_identifier = replace(var.name, "/-+/", "-")
}

resource "aws_db_instance" "this" {
  identifier     = local.database_identifier
  engine         = "postgres"
  engine_version = "16"
  instance_class = var.db_instance_class
  tags           = var.tags

  db_name  = "metaflow"
  username = "metaflow"
  password = aws_ssm_parameter.password.value

  db_subnet_group_name   = aws_db_subnet_group.this.name
  vpc_security_group_ids = [aws_security_group.database.id]
  publicly_accessible    = false

  storage_type          = "gp3"
  storage_encrypted     = true
  allocated_storage     = 20
  max_allocated_storage = 200

  backup_retention_period = 7
  skip_final_snapshot     = var.force_destroy
  # With the group's id, the name is free even if an earlier stack left a snapshot.
  final_snapshot_identifier = "${local.database_identifier}-${aws_security_group.database.id}"
}
