package policy

// CounterFor returns the counter and the quota that the limit would use for the attributes that an
// operator gives, whether or not they meet its match. A secret may be given as its digest. It fails
// only if the attributes exceed a request's bounds.
func (p *Policy) CounterFor(l *Limit, attributes map[string]string) (*Applied, error) {
	var pairs []string
	for name, value := range attributes {
		pairs = append(pairs, name, value)
	}
	if err := CheckAttributes(pairs); err != nil {
		return nil, err
	}
	e := &Evaluation{TakesDigests: true}
	p.identify(e, pairs)
	l.match.hold(&e.request, &e.captures) // This only captures the path's named segments.
	e.appendKey(l, p.ipv6Prefix)
	a := &Applied{Limit: l, Quota: e.quotaOf(l), Key: e.keys}
	if l.Sharing != nil {
		e.share(a)
	}
	return a, nil
}
