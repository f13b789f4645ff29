# The service's own address changes whenever it restarts, and deployed flows keep the one they were given.

locals {
  port = 8080
}

resource "aws_security_group" "service" {
  name_prefix = "${var.name}-"
  description = "Metaflow metadata service and its load balancer"
  vpc_id      = var.vpc_id
  tags        = var.tags
}

resource "aws_vpc_security_group_ingress_rule" "service" {
  for_each = toset(var.client_cidr_blocks)

  security_group_id = aws_security_group.service.id
  cidr_ipv4         = each.key
  ip_protocol       = "tcp"
  from_port         = local.port
  to_port           = local.port
  tags              = var.tags
}

resource "aws_vpc_security_group_egress_rule" "service" {
  security_group_id = aws_security_group.service.id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "-1"
  tags              = var.tags
}

resource "aws_lb" "this" {
  name_prefix        = "mf-"
  load_balancer_type = "network"
  internal           = true
  subnets            = var.subnet_ids
  security_groups    = [aws_security_group.service.id]
  tags               = var.tags

  # The one task is in one zone.
  enable_cross_zone_load_balancing = true
}

resource "aws_lb_target_group" "this" {
  name_prefix          = "mf-"
  vpc_id               = var.vpc_id
  target_type          = "ip"
  protocol             = "TCP"
  port                 = local.port
  deregistration_delay = 30
  tags                 = var.tags

  health_check {
    protocol          = "HTTP"
    path              = "/ping"
    interval          = 10
    healthy_threshold = 2
  }
}

resource "aws_lb_listener" "this" {
  load_balancer_arn = aws_lb.this.arn
  protocol          = "TCP"
  port              = local.port
  tags              = var.tags

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.this.arn
  }
}
