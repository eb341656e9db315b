package policy

// Quotas lists the quotas that one of the limit's counters may be under: its own, its overrides',
// and the smallest that a row of the lookup gives it, leaving out rows that deny all.
func (p *Policy) Quotas(l *Limit) []*Quota {
	quotas := []*Quota{l.Quota}
	for _, o := range l.overrides {
		quotas = append(quotas, o.quota)
	}
	if p.Lookup == nil {
		return quotas
	}
	for layer := p.Lookup.rows.Load(); layer != nil; layer = layer.under {
		if q := layer.smallestQuotas[l.Name]; q != nil {
			quotas = append(quotas, q)
		}
	}
	return quotas
}

// noteQuota keeps smallestQuotas up to date with one more row's quota, which may be nil.
func (r *rows) noteQuota(limit string, q *Quota) {
	if q == nil || q.Rule.Closed {
		return
	}
	if r.smallestQuotas == nil {
		r.smallestQuotas = map[string]*Quota{}
	}
	if known := r.smallestQuotas[limit]; known == nil || q.Rule.Limit < known.Rule.Limit {
		r.smallestQuotas[limit] = q
	}
}
